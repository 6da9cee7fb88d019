import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import deepity as dp
from deepity.runtime.mpi import MPIRanks
from deepity.runtime.ranks import ALONE, launched_ranks
from tests.support.processes import run_module

MPIEXEC = Path(sys.executable).with_name("mpiexec.gforker")
IN_ONE_MACHINE = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}


def launch(case, folder, ranks=2, **variables):
    if not MPIEXEC.exists():
        pytest.skip("needs MPICH")
    launcher = [MPIEXEC, "-n", str(ranks)] if ranks else []
    script = "tests.training.ranks_script"
    return run_module(script, case, folder, launcher=launcher, **IN_ONE_MACHINE, **variables)


def assert_finishes(case, folder, ranks=2):
    job = launch(case, folder, ranks)
    assert job.stdout.count("finished") == ranks, job.stderr
    return job


def test_every_rule_gives_what_one_process_gives_or_is_refused(tmp_path):
    assert_finishes("rules", tmp_path)


def test_batch_norm_dropout_and_embeddings_give_what_one_process_gives(tmp_path):
    assert_finishes("layers", tmp_path)


def test_ranks_read_their_own_shares_and_the_first_reports_and_saves(tmp_path):
    job = assert_finishes("data", tmp_path, ranks=3)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    assert job.stderr.count("epoch 1/1: energy=") == 1


def test_a_distributed_sampler_does_the_sharing_itself(tmp_path):
    assert_finishes("loader", tmp_path)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("failing_callback", "ZeroDivisionError"),
        ("failing_between_fits", "the disk has gone"),
        ("different_arrays", "Rank 1 differs from rank 0: the data is not the same"),
        ("different_batches", "The ranks differ at batch 0"),
    ],
)
def test_a_failure_on_one_rank_stops_them_all(case, message, tmp_path):
    job = launch(case, tmp_path)
    assert job.returncode != 0
    assert message in job.stderr
    assert "finished" not in job.stdout


SRUN = {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.7.0"}


@pytest.mark.parametrize(
    ("variables", "is_alone"),
    [
        ({"PMIX_RANK": "0"}, True),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "4"}, True),
        ({"SLURM_NTASKS": "4"}, True),  # a batch script, which no launcher started
        ({"PMI_SIZE": "1", "SLURM_STEP_NUM_TASKS": "4"}, True),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "2"}, False),
        (SRUN, False),
        ({"PMIX_RANK": "1"}, False),
        ({"PMI_SIZE": "1", "OMPI_COMM_WORLD_SIZE": "2"}, False),
    ],
    ids=str,
)
def test_one_task_is_alone_and_needs_no_mpi(variables, is_alone, monkeypatch):
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    if is_alone:
        assert launched_ranks() is ALONE
    else:
        with pytest.raises(ImportError, match=r"pip install mpi4py.*parallel=False"):
            dp.mpi_rank()


def test_the_launcher_of_another_mpi_is_refused(tmp_path):
    job = launch("data", tmp_path, ranks=0, OMPI_COMM_WORLD_SIZE="2")
    assert "started 2 processes, but MPI has joined 1" in job.stderr
    assert not list(tmp_path.iterdir())


def test_a_missing_nccl_is_named(monkeypatch):
    cuda = SimpleNamespace(get_current_stream=None, nccl=SimpleNamespace(available=False))
    monkeypatch.setitem(sys.modules, "cupy.cuda", cuda)
    with pytest.raises(ImportError, match="pip install nvidia-nccl-cu13"):
        MPIRanks(SimpleNamespace(rank=0, size=2))._add_on_gpus(None)
