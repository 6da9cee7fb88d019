import contextlib
import copy
import json
import os
import signal
import struct
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

import deepity as dp
from deepity.checkpoints.files import FileInUseError, read, write
from tests.support.compare import assert_identical
from tests.support.variants import VARIANTS, everything


def saved(name, path):
    network, data = VARIANTS[name]
    net = network()
    net.fit(**data, progress=False)
    net.save(path)
    return net


@pytest.fixture
def path(tmp_path):
    saved("PCN", tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


def assert_refused(path, message):
    with pytest.raises(dp.CheckpointError, match=message) as refusal:
        dp.load(path)
    assert path.name in str(refusal.value)


def with_metadata(path, **changes):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata | changes)


def test_a_file_cut_or_lengthened_anywhere_is_refused(path):
    whole = path.read_bytes()
    for contents in [*(whole[:n] for n in (*range(0, len(whole), 97), -1)), whole + b"\0"]:
        path.write_bytes(contents)
        assert_refused(path, "truncated")


def test_a_changed_byte_is_refused_or_changes_nothing(path):
    rng, whole, intact = np.random.default_rng(0), path.read_bytes(), everything(dp.load(path))
    harmless = 0
    for place in [*range(16), *rng.integers(len(whole), size=600)]:
        changed = bytearray(whole)
        changed[place] ^= 1 << rng.integers(8)
        path.write_bytes(changed)
        try:
            assert_identical(everything(dp.load(path)), intact)
            harmless += 1
        except dp.CheckpointError:
            continue
    assert harmless < 5


def test_an_altered_weight_is_named(path):
    path.write_bytes(path.read_bytes()[:-4] + struct.pack("<f", 1.5))
    assert_refused(path, "altered or damaged")


def test_a_newer_version_is_named(path):
    with_metadata(path, version="3")
    assert_refused(path, "version 3, newer than this release's 2")


def test_bare_weights_are_not_a_checkpoint(path):
    safetensors.numpy.save_file({"0.weight": np.ones(3)}, path)
    assert_refused(path, "not a Deepity checkpoint.*load_state_dict")


def test_what_is_not_a_file(tmp_path):
    assert_refused(tmp_path, "not a file")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        dp.load(tmp_path / "nowhere")
    with pytest.raises(OSError, match="a folder"):
        VARIANTS["PCN"][0]().save(tmp_path)


def test_absurd_sizes_are_refused(path):
    description, arrays = read(path)
    path.write_bytes(struct.pack("<Q", 2**60) + b"{}")
    assert_refused(path, "damaged")
    if sys.platform != "win32":
        os.truncate(path, 2**42)  # sparse, so it takes no room
        assert_refused(path, "GiB of memory")
    for width in (10**6, 10**12):
        text = (
            json.dumps(description).replace("[5]", f"[{width}]").replace('_n": 5', f'_n": {width}')
        )
        write(path, json.loads(text), arrays)
        assert_refused(path, "GiB of memory")
    description["graph"]["edges"][1]["delay"] = 10**9
    write(path, description, arrays)
    assert_refused(path, "delay .* may be at most")


@pytest.mark.parametrize("field", ["out_channels", "pad_h", "pad_w"])
def test_an_absurd_layer_is_refused_before_its_tables_are_built(field, path):
    saved("ConvolutionalPCN", path)
    description, arrays = read(path)
    description["graph"]["edges"][0]["layers"][0][1]["Convolution"][field] = 10**11
    write(path, description, arrays)
    assert_refused(path, "GiB of memory")


@pytest.mark.parametrize(
    "part", [{"os.system": {}}, {"op": "np"}, {"custom": "eval"}, {"load": {}}]
)
def test_nothing_is_looked_up_but_the_listed_parts(part, path):
    description, arrays = read(path)
    description["graph"]["nodes"][1]["activation"] = part
    write(path, description, arrays)
    assert_refused(path, "this release lacks|not part of Deepity")


def places(value):
    """Every (container, key) in some JSON."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("name", ["FullPCN", "ConvolutionalPCN", "FeedbackChain"])
def test_a_wrong_description_with_a_right_checksum_never_crashes(name, path):
    saved(name, path)
    rng, (intact, arrays), refused = np.random.default_rng(0), read(path), 0
    rubbish = [None, True, -1, 0, 2, 7, 10**15, 0.5, "", "input", [], [3], {}, {"TanH": {}}]
    for _ in range(100):
        description, changed = copy.deepcopy(intact), dict(arrays)
        if rng.random() < 0.1:
            changed[rng.choice(list(arrays))] = np.ones(rng.integers(1, 9, rng.integers(3)))
        else:
            everywhere = list(places(description))
            container, key = everywhere[rng.integers(len(everywhere))]
            container[key] = rubbish[rng.integers(len(rubbish))]
        write(path, description, changed)
        try:
            net = dp.load(path)
        except dp.CheckpointError:
            refused += 1
            continue
        with contextlib.suppress(ArithmeticError, TypeError, ValueError, Warning):
            net.fit(**VARIANTS[name][1], progress=False)
    assert 50 < refused < 100


def test_optimiser_state_of_the_wrong_shape_never_reaches_a_kernel(path):
    description, arrays = read(path)
    write(path, description, arrays | {"optimizer/mean/0.weight": np.ones((1, 1))})
    with pytest.raises(ValueError, match=r"optimizer/mean/0.weight' has shape \(1, 1\)"):
        dp.load(path).fit(**VARIANTS["PCN"][1], progress=False)


def test_a_full_disk_leaves_the_earlier_file_whole(path):
    import resource

    earlier, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    net = VARIANTS["DKPPCN"][0]()
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with pytest.raises(OSError, match="too large"):  # noqa: PT012
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
            net.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == earlier
    assert list(path.parent.iterdir()) == [path]


@pytest.fixture
def held_open(path, monkeypatch):
    """As on Windows, `path` cannot be replaced until so many waits have gone by."""

    def hold(waits):
        waited, replace = [], Path.replace

        def refuse(draft, target):
            if target.name == path.name and len(waited) <= waits:
                raise PermissionError(13, "Access is denied")
            return replace(draft, target)

        monkeypatch.setattr("time.sleep", waited.append)
        monkeypatch.setattr(Path, "replace", refuse)

    return hold


def test_saving_waits_for_a_reader(path, held_open):
    held_open(waits=3)
    assert_identical(everything(saved("DKPPCN", path)), everything(dp.load(path)))
    assert os.listdir(path.parent) == [path.name]


def test_a_file_that_stays_open_loses_neither_checkpoint(path, held_open):
    net, before = VARIANTS["DKPPCN"][0](), path.read_bytes()
    held_open(waits=99)
    with pytest.raises(FileInUseError, match=r"has it open.*net\.unsaved\.safetensors"):
        net.save(path)
    assert path.read_bytes() == before
    assert_identical(everything(dp.load(path.with_stem("net.unsaved"))), everything(net))


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows locks an open file")
def test_saving_outlasts_a_real_reader(path):
    with path.open("rb") as reader:
        threading.Timer(0.3, reader.close).start()
        assert_identical(everything(saved("DKPPCN", path)), everything(dp.load(path)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links and permissions")
def test_saving_keeps_a_link_and_the_files_permissions(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o640)
    net = saved("DKPPCN", link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert_identical(everything(dp.load(path)), everything(net))


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    network, data = VARIANTS["PCN"]
    first, second = (network().fit(**data, checkpoint="~/net", progress=False) for _ in range(2))
    assert first["seconds"] == second["seconds"]  # since it was only restored
    assert isinstance(dp.load("~/net"), dp.PCN)
    assert os.listdir(tmp_path) == ["home"]


def test_a_read_only_file_or_a_folder_to_be_is_not_written(path):
    net, before = dp.PCN([2, 2]), path.read_bytes()
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        net.save(path)
    with pytest.raises(OSError, match="folder"):
        net.save(f"{path.parent}/runs/")
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]
