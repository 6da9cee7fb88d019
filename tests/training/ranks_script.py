"""What test_mpi runs under mpiexec. Each rank checks the shared run against its own lone one."""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import deepity as dp
from deepity.runtime.ranks import launched_ranks
from tests.support.compare import assert_close, assert_identical
from tests.support.sources import Numbered
from tests.support.variants import (
    CLASSES,
    DENSE,
    FRAMES,
    RECURRENT,
    VARIANTS,
    X,
    everything,
    untimed,
    variant,
)

QUIET = {"epochs": 2, "progress": False}
RANK, plain = dp.mpi_rank(), VARIANTS["noisy"][0]


def check(network, shared, alone=None):
    """Every rank but the first starts from other weights, which must be replaced."""
    together, lone = network(seed=None if RANK else 0, dtype="float64"), network(dtype="float64")
    history = together.fit(**shared, **QUIET)
    assert_close(
        untimed(history), untimed(lone.fit(**alone or shared, **QUIET, parallel=False)), 1e-9
    )
    assert_close(together._snapshot().progress.variables, lone._snapshot().progress.variables, 1e-9)
    assert_identical(*launched_ranks().gather(everything(together))[:2])


@dataclass(frozen=True)
class Momentum(dp.Rule):
    def variables(self, graph):
        return {"velocity": (5, 4)}

    def learn(self, net):
        gradients = net.settle().gradients()
        net.kept["velocity"] = net.kept["velocity"] / 2 + gradients["0.weight"]
        return gradients | {"0.weight": net.kept["velocity"]}


HELD = np.random.default_rng(0).random(FRAMES.shape[:2]) < 0.7
TEMPORAL = {"sequence": FRAMES[:2], "Y": CLASSES, "mask": HELD[:2], "tol": 0.1}
RULES = [
    variant(dp.PCN, rule="alm"),
    variant(dp.PCN, rule="ep", solver="nesterov"),
    variant(dp.PCN, rule=dp.EquilibriumPropagation(phases="random_sign")),
    variant(dp.PCN, rule="z_il"),
    variant(dp.PCN, rule=Momentum(), solver="adam"),
    variant(dp.PCN, RECURRENT, TEMPORAL | {"validation": (FRAMES[:2], CLASSES)}),
    variant(dp.PCN, (*DENSE[:2], dp.BatchNorm(), DENSE[-1]), optimizer="SGD"),
]


def check_resuming(network, data, path):
    """From the middle of an epoch."""
    resumed, unbroken, data = network(), network(), data | QUIET
    network().fit(**data, checkpoint=path, batch_callbacks=[lambda _, news: news["step"] == 5])
    resumed.fit(**data, checkpoint=path)
    unbroken.fit(**data)
    assert_identical(everything(resumed), everything(unbroken))


def rules(folder):
    for number, (network, data) in enumerate(RULES):
        check(partial(network, fuse=False), data)
        check_resuming(partial(network, fuse=False), data, folder / str(number))
    network, data = variant(dp.PCN, rule="monte_carlo", noise=0.1)
    with pytest.raises(ValueError, match="monte_carlo"):
        network(fuse=False).fit(**data, **QUIET)
    check_resuming(partial(network, fuse=False), data | {"parallel": False}, folder / f"of {RANK}")
    for name, (network, data) in VARIANTS.items():
        if name == "incremental":
            with pytest.raises(ValueError, match="use_ipc"):
                network().fit(**data, **QUIET)
        else:
            check(network, data)


def layers(folder):
    """Batch statistics and the gradient of an embedding are sums over the batch too."""

    def network(make, shape, seed=0, dtype="float64"):
        net = dp.PCN(make(), input_shape=shape, dtype=dtype)
        return net.configure(seed=seed, use_cross_entropy=True, optimizer=dp.SGD())

    def resnet():
        return [*dp.models.resnet(7, (3,), 1)[:-1], dp.Dropout(0.2), dp.Linear(3, 7)]

    rng, transformer = np.random.default_rng(0), partial(dp.models.transformer, 7, 8, 2, 1)
    tokens, images = rng.integers(7, size=(11, 6)), rng.normal(size=(11, 2, 4, 3))
    check(partial(network, transformer, 5), {"X": tokens[:, :-1], "Y": tokens[:, 1:]})
    check(partial(network, resnet, (2, 4, 3)), {"X": images, "Y": tokens[:, 0]})


def data(folder):
    check(plain, {"X": X, "Y": CLASSES, "validation": (X[:1], CLASSES[:1]), "batch_size": 5})
    check(plain, {"X": [(X[:7], CLASSES[:7]), (X[7:8], CLASSES[7:8])]})
    check(plain, {"X": Numbered(), "validation": Numbered()})

    source = Numbered()
    plain().fit(source, batch_size=7, progress=False)
    shares = launched_ranks().gather(source.read)
    assert sorted(row for share in shares for row in share) == list(range(len(X)))

    # Each rank names a file of its own, to show which of them write and read.
    path, resumed, unbroken = folder / str(RANK), plain(), plain()
    plain().fit(X, CLASSES, checkpoint=path)
    resumed.fit(X, CLASSES, checkpoint=path, **QUIET)
    unbroken.fit(X, CLASSES, **QUIET)
    assert_identical(everything(resumed), everything(unbroken))


def loader(folder):
    from torch import tensor
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    rows = TensorDataset(tensor(X[:12]), tensor(CLASSES[:12]))
    sampler = DistributedSampler(rows, 2, RANK, shuffle=False)
    shared, alone = DataLoader(rows, 4, sampler=sampler), DataLoader(rows, 8)
    check(VARIANTS["PCN"][0], {"X": shared}, {"X": alone})


def failing_callback(folder):
    plain().fit(X, CLASSES, 10**9, callbacks=[lambda net, history: 1 / (1 - RANK) == 0])


def failing_between_fits(folder):
    plain().fit(X, CLASSES)
    if RANK == 1:
        raise OSError("the disk has gone")
    plain().fit(X, CLASSES)


def different_arrays(folder):
    plain().fit(X + RANK, CLASSES)


def different_batches(folder):
    plain().fit([(np.roll(X, RANK, axis=0), CLASSES)])


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
    print("finished", RANK, flush=True)
