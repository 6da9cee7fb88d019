import itertools
import threading

import numpy as np
import pytest
import torch

import deepity as dp
from deepity.datasets import ImageArrays, Transform
from tests.support.compare import assert_identical

IMAGE = np.arange(1.0, 41).reshape(2, 4, 5)
X = np.random.default_rng(0).random((23, 2, 4, 5), dtype=np.float32)
Y = np.arange(23) % 3


def test_every_crop_and_mirror_image_comes_up_and_nothing_else():
    source = ImageArrays([IMAGE] * 600, np.zeros(600), Transform((3, 5), padding=1, flip=True))
    padded = np.pad(IMAGE, [(0, 0), (1, 1), (1, 1)])
    expected = {
        padded[:, top : top + 3, left : left + 5][..., ::step].tobytes()
        for top, left, step in itertools.product(range(4), range(3), (1, -1))
    }
    assert source.shape == (2, 3, 5)
    assert {x.tobytes() for x in source.read(range(600))[0]} == expected


def test_the_testing_form_is_the_normalised_centre():
    transform = Transform((2, 3), flip=True, mean=(1, 2), std=(2, 4)).for_testing()
    images, _ = ImageArrays([IMAGE] * 9, np.zeros(9), transform).read(range(9))
    expected = [(IMAGE[0, 1:3, 1:4] - 1) / 2, (IMAGE[1, 1:3, 1:4] - 2) / 4]
    np.testing.assert_array_equal(images, [expected] * 9)


def test_a_sample_depends_on_the_seed_and_not_on_its_batch():
    source = ImageArrays(X, Y, Transform(3, flip=True), workers=3)
    whole, _ = source.read(range(23), seed=5)
    order = np.array_split(np.random.default_rng(0).permutation(23), 9)
    for rows, (images, labels) in zip(order, source.batches(order, 5), strict=True):
        np.testing.assert_array_equal(images, whole[rows], strict=True)
        np.testing.assert_array_equal(labels, Y[rows])
    assert not np.array_equal(source.read(range(23), seed=6)[0], whole)


def test_it_reads_only_a_few_batches_ahead_and_closing_ends_its_threads():
    asked, before = itertools.count(), threading.active_count()
    batches = ImageArrays(X, Y, workers=2).batches((np.array([0]) for _ in asked), 0)
    for _ in range(10):
        next(batches)
    batches.close()
    assert (next(asked), threading.active_count()) == (12, before)


@pytest.mark.parametrize("kind", ["ImageArrays", "DataLoader"])
def test_fit_learns_from_a_stream_what_it_learns_from_arrays(kind, device):
    def trained(*data, **options):
        layers = dp.Convolution(4, 3, 3), dp.TanH(), dp.Flatten(), dp.Linear(24, 3)
        net = dp.PCN(*layers, input_shape=(2, 4, 5), batch_size=5, device=device).configure(seed=0)
        net.fit(*data, epochs=2, progress=False, **options)
        return net.state_dict()

    if kind == "ImageArrays":
        assert_identical(trained(ImageArrays(X, Y)), trained(X, Y))
    else:
        pairs = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
        loader = torch.utils.data.DataLoader(pairs, batch_size=5)
        assert_identical(trained(loader), trained(X, Y, shuffle=False))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ImageArrays(X.reshape(23, -1), Y), r"\(N, channels, height, width\)"),
        (lambda: ImageArrays(X, Y[1:]), "Y must have N rows"),
        (lambda: ImageArrays(X, Y, Transform(5)), r"crop of \(5, 5\) does not fit"),
        (lambda: ImageArrays(X, Y, Transform(mean=(0, 0, 0))), "each of the 2 channels"),
        (lambda: ImageArrays(X, Y, workers=0), "workers must be a whole number"),
        (lambda: Transform(std=(1, 0)), "std above 0"),
        (lambda: ImageArrays(X, Y, np.flip), "must be a deepity.datasets.Transform"),
    ],
)
def test_what_cannot_work_is_refused_at_once(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(
    ("shape", "last", "stated"),
    [
        ((3, 32, 32), True, None),
        ((1, 8, 9), True, None),
        ((64, 3, 3), False, None),
        ((13, 20, 30), False, None),
        ((13, 20, 30), True, "last"),
        ((64, 8, 9), False, "first"),
    ],
)
def test_images_come_out_with_their_channels_first(shape, last, stated):
    images, transform = np.random.default_rng(0).random((5, *shape)), Transform(padding=2)
    given = np.moveaxis(images, 1, -1) if last else images
    found, _ = ImageArrays(given, Y[:5], transform, channels=stated).read(range(5))
    np.testing.assert_array_equal(found, transform(images, range(5), 0))


def test_grey_images_need_no_channel_and_a_doubtful_layout_is_refused():
    np.testing.assert_array_equal(ImageArrays(X[:, 0], Y).read([3])[0], X[3:4, :1])
    with pytest.raises(ValueError, match=r"could have 20 channels or 13\. Say which"):
        ImageArrays(np.zeros((23, 20, 20, 13)), Y)
