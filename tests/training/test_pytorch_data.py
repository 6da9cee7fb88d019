"""Datasets, DataLoaders and sources give what their arrays give."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset

import deepity as dp
from tests.support.compare import assert_close, assert_identical
from tests.support.sources import Numbered
from tests.support.variants import CLASSES, FRAMES, RECURRENT, VARIANTS, X, untimed

network = VARIANTS["PCN"][0]


def dataset(*arrays):
    return TensorDataset(*map(torch.tensor, arrays))


def test_a_dataset_is_batched_and_shuffled_as_arrays_are():
    rows, streamed, whole = dataset(X, CLASSES), network(fuse=False), network(fuse=False)
    options = {"epochs": 2, "batch_size": 5, "progress": False}
    history = streamed.fit(rows, validation=rows, **options)
    expected = whole.fit(X, CLASSES, validation=(X, CLASSES), **options)
    assert_identical(streamed.state_dict(), whole.state_dict())
    assert untimed(history) == untimed(expected)


def test_a_datasets_transforms_follow_the_seed_and_leave_the_global_generators_alone():
    class Noisy(Dataset):
        def __init__(self):
            self.drawn = []

        def __len__(self):
            return 3

        def __getitem__(self, row):
            self.drawn.append(torch.rand(()).item())
            return X[row], CLASSES[row]

    first, second, state = Noisy(), Noisy(), torch.get_rng_state()
    for data in (first, second):
        network(fuse=False).fit(data, epochs=2, progress=False)
    assert first.drawn == second.drawn
    assert len(set(first.drawn)) == 6
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "data",
    [
        lambda: Numbered(noise=0),
        lambda: dataset(X),
        lambda: dataset(X, CLASSES + 99),
        lambda: DataLoader(dataset(X, CLASSES), 4),
        lambda: DataLoader(torch.tensor(X), 4),
        lambda: (x for x in np.split(X, [5, 6])),
        lambda: iter(X),
    ],
)
def test_predict_takes_whatever_fit_takes(data, device):
    net = network(device=device)
    assert_close(net.predict(data()), net.predict(X), 1e-6)


def test_predict_refuses_an_order_that_nobody_knows():
    with pytest.raises(ValueError, match="This DataLoader shuffles"):
        network().predict(DataLoader(dataset(X), 4, shuffle=True))


def recurrent():
    return dp.FeedbackChain(*RECURRENT, batch_size=6, fuse=False).configure(seed=0)


RNG = np.random.default_rng(0)
TRIALS = FRAMES.swapaxes(0, 1)  # in batches of 6, there are as many rows as steps
TARGETS = {
    "values for each step": RNG.normal(size=(6, 13, 3)),
    "a class for each step": RNG.integers(3, size=(6, 13, 1)),
    "values": RNG.normal(size=(13, 3)),
    "a class": CLASSES,
}


@pytest.mark.parametrize("loader", [False, True])
@pytest.mark.parametrize("kind", TARGETS)
def test_pytorchs_sequences_have_the_batch_first(kind, loader):
    Y, streamed, whole = TARGETS[kind], recurrent(), recurrent()
    rows = dataset(TRIALS, Y.swapaxes(0, 1).squeeze() if Y.ndim == 3 else Y)
    data = DataLoader(rows, 6) if loader else rows
    options = {"loss_at": "all", "shuffle": False, "progress": False}
    history = streamed.fit(sequence=data, validation=data, **options)
    expected = whole.fit(sequence=FRAMES, Y=Y, validation=(FRAMES, Y), **options)
    assert_close(streamed.state_dict(), whole.state_dict(), 1e-6)
    assert_close(untimed(history), untimed(expected), 1e-6)
    assert_close(streamed.predict(sequence=data), whole.predict(sequence=FRAMES), 1e-6)


def test_sequences_whose_axes_are_in_doubt_are_refused():
    def time_first(samples):
        return pad_sequence([x for x, _ in samples]), torch.stack([y for _, y in samples])

    loader = DataLoader(dataset(TRIALS, CLASSES), 4, collate_fn=time_first)
    with pytest.raises(ValueError, match="batch_first=True"):
        recurrent().fit(sequence=loader, progress=False)
    three_steps = dataset(TRIALS[:, :3], RNG.integers(3, size=(13, 3)))
    with pytest.raises(ValueError, match="a target for each row or a class for each row and step"):
        recurrent().fit(sequence=three_steps, loss_at="all", progress=False)
