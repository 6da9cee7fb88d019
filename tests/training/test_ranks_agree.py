"""Ranks that were set up for different runs are refused. mpiexec runs this file as a script."""

import sys
from pathlib import Path

import numpy as np
import pytest

import deepity as dp
from deepity.runtime.ranks import launched_ranks
from deepity.training.agreement import require_same_networks
from tests.support.compare import assert_identical
from tests.support.processes import run_module
from tests.support.variants import CLASSES, X
from tests.training.test_mpi import IN_ONE_MACHINE, MPIEXEC


def network(*layers, **options):
    return dp.PCN(*layers or [dp.Linear(4, 3)], fuse=False).configure(**{"seed": 0} | options)


def launch(case, folder):
    if not MPIEXEC.exists():
        pytest.skip("needs MPICH")
    script, launcher = "tests.training.test_ranks_agree", [MPIEXEC, "-n", "2"]
    return run_module(script, case, folder, launcher=launcher, **IN_ONE_MACHINE)


def test_what_differs_is_named_and_ends_the_job(tmp_path):
    job = launch("different", tmp_path)
    assert job.returncode != 0
    assert "the learning_rate is not the same (0.25 there and 0.5 here)" in job.stderr
    assert "parallel=False" in job.stderr


def test_ranks_resume_shuffled_batches_and_share_a_metric(tmp_path):
    job = launch("together", tmp_path)
    assert job.stdout.count("finished") == 2, job.stderr


def different(rank, folder):
    others = {
        "seed": network(seed=rank),
        "learning_rate": network(learning_rate=rank),
        "optimizer": network(optimizer=dp.SGD(rank / 2)),
        "graph": network(dp.Linear(4, 3, bias=bool(rank))),
    }
    for name, net in others.items():
        with pytest.raises(ValueError, match=f"Rank 1 differs from rank 0: the {name} is not"):
            require_same_networks(net._trainee(net._reader.data), launched_ranks())
    others["seed"].fit(X, CLASSES, progress=False, parallel=False)
    set_apart = [lambda net, history: net.set_learning_rate((1 + rank) / 4)]
    network(seed=None if rank else 0).fit(X, CLASSES, 2, callbacks=set_apart, progress=False)


def together(rank, folder):
    class Shuffled:
        def __iter__(self):
            return ((X[x], CLASSES[x]) for x in np.array_split(np.random.permutation(len(X)), 4))

    def run(seed, path, stop=0):
        np.random.seed(seed)
        net = network()
        options = {"validation": (X, CLASSES), "metrics": {"rows": lambda outputs, _: len(outputs)}}
        options["batch_callbacks"] = [lambda net, batch: batch["step"] == stop]
        history = net.fit(Shuffled(), epochs=2, checkpoint=path, progress=False, **options)
        assert set(history["val_rows"]) == {len(X)}
        return net.state_dict()

    run(0, folder / "run", stop=6)
    assert_identical(run(1 + rank, folder / "run"), run(0, None))
    print("finished")


if __name__ == "__main__":
    globals()[sys.argv[1]](dp.mpi_rank(), Path(sys.argv[2]))
