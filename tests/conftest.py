import gc
import re
import shutil
import signal
import sys
from importlib.util import find_spec

import pytest

from deepity.compiler.pipeline import DEBUGGING
from tests.support.emulated_gpu import EmulatedDevice, EmulatedGPU

LACKING_ON_SOME_SYSTEMS = {"mpi4py", "resource"}

DEBUGGING.verifies = True
# A job that a script starts in the background ignores Ctrl-C, and so would the tests of it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def skipped_if_the_system_lacks_a_module(report):
    missing = re.search(r"No module named '(\w+)'", report.longreprtext) if report.failed else None
    if missing and missing[1] in LACKING_ON_SOME_SYSTEMS and not find_spec(missing[1]):
        report.outcome, report.longrepr = "skipped", (report.fspath, 1, f"needs {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skipped_if_the_system_lacks_a_module((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skipped_if_the_system_lacks_a_module((yield))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would search PyTorch and the other imports again


def pytest_runtest_setup():
    if torch := sys.modules.get("torch"):  # importing it here would slow every small run
        torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the fused path is tested")
    parser.addoption(
        "--no-memory-pool",
        action="store_true",
        help="give each GPU array its own allocation, so that compute-sanitizer sees its bounds",
    )


def pytest_itemcollected(item):
    if "device" in getattr(item, "fixturenames", ()):
        item.add_marker("gpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on the GPU when given --device cuda")
    if config.getoption("--no-memory-pool"):
        import cupy

        cupy.cuda.set_allocator(None)


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def cupy(device):
    if device == "cpu":
        pytest.skip("needs a GPU: run make test-gpu")
    import cupy

    return cupy


@pytest.fixture
def emulated():
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs Linux and g++, to build the CUDA kernels for the host")
    return EmulatedGPU(EmulatedDevice())


@pytest.fixture
def gpu(request, device):
    """The CUDA back end: on the GPU if one is being tested, or else on the host."""
    from deepity.runtime.devices import backend_for

    return request.getfixturevalue("emulated") if device == "cpu" else backend_for(device, True)


@pytest.fixture(params=["tree", "chain"])
def schedule(request):
    return request.param
