import gzip
import hashlib
import shutil
import socket

import numpy as np
import pytest

import deepity as dp
from deepity.datasets import idx

IMAGES = np.random.default_rng(0).integers(256, size=(2, 3, 28, 28), dtype=np.uint8)
NAMES = [
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
]
DATA = {
    "mnist": (dp.datasets.mnist, "MNIST_CHECKSUMS", IMAGES[0], np.uint8([7, 0, 9])),
    "fashion-mnist": (
        dp.datasets.fashion_mnist,
        "FASHION_CHECKSUMS",
        IMAGES[1],
        np.uint8([1, 2, 1]),
    ),
}


@pytest.fixture(autouse=True)
def published(site, monkeypatch):
    """Three-image data sets in the published format, with their checksums in force."""
    for name, (_, table, images, labels) in DATA.items():
        (site / name).mkdir()
        checksums = []
        for file, array in zip(NAMES, (images, labels) * 2, strict=True):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            contents = header + array.tobytes()
            packed = gzip.compress(contents)
            (site / name / file).write_bytes(packed)
            checksums.append([hashlib.md5(x).hexdigest() for x in (packed, contents)])
        monkeypatch.setattr(idx, table, checksums)


def assert_loads(name):
    load, _, images, labels = DATA[name]
    for X, y in load():
        np.testing.assert_array_equal(X, images.reshape(3, 784) / np.float32(255), strict=True)
        np.testing.assert_array_equal(y, labels)


@pytest.mark.parametrize("name", DATA)
def test_deepity_data_may_name_the_folder_or_its_parent(name, site, monkeypatch, tmp_path):
    for folder in (site / name, site):
        monkeypatch.setenv("DEEPITY_DATA", str(folder))
        assert_loads(name)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("unpacked", [False, True])
@pytest.mark.parametrize(
    ("name", "theirs"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")]
)
def test_torchvisions_copy_is_found(name, theirs, unpacked, site, monkeypatch, tmp_path):
    raw = tmp_path / "data" / theirs / "raw"
    shutil.move(site / name, raw)
    for path in list(raw.iterdir()) * unpacked:
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    for folder in (raw, *raw.parents[:2]):
        monkeypatch.setenv("DEEPITY_DATA", str(folder))
        assert_loads(name)


def test_a_silent_server_is_given_up_on(monkeypatch):
    monkeypatch.setattr("deepity.datasets.files.TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(idx, "MNIST_URL", f"http://127.0.0.1:{silent.getsockname()[1]}/")
        with pytest.raises(OSError, match=r"Cannot download .*timed out.*DEEPITY_DATA"):
            dp.datasets.mnist()


def test_one_data_set_is_not_taken_for_the_other(site, monkeypatch):
    monkeypatch.setenv("DEEPITY_DATA", str(site / "mnist"))
    assert_loads("fashion-mnist")


@pytest.mark.parametrize("name", DATA)
def test_a_download_is_cached(name, site, capsys):
    assert_loads(name)
    assert "100%" in capsys.readouterr().err
    shutil.rmtree(site / name)
    assert_loads(name)


@pytest.mark.parametrize(
    "contents", [b"not gzip", gzip.compress(b"other data", mtime=0)], ids=["damaged", "altered"]
)
def test_a_wrong_file_is_named(site, contents):
    (site / "mnist" / "t10k-labels-idx1-ubyte.gz").write_bytes(contents)
    for root in (site, None):
        with pytest.raises(ValueError, match="t10k-labels-idx1-ubyte"):
            dp.datasets.mnist(root)


def test_the_sample():
    (X, y), (test_X, test_y) = dp.datasets.mnist_sample()
    assert (X.shape, test_X.shape, test_y.shape) == ((5000, 784), (1000, 784), (1000,))
    assert (X.dtype, X.min(), X.max()) == (np.float32, 0, 1)
    assert y[:5].tolist() == [5, 0, 4, 1, 9]
