"""What a user is told when CuPy does not suit the machine."""

import sys
from types import SimpleNamespace

import pytest

import deepity as dp


@pytest.fixture(autouse=True)
def fresh_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepity.backends.cuda.device", None)
    del sys.modules["deepity.backends.cuda.device"]


@pytest.mark.parametrize(
    ("installed", "repair"),
    [
        ([], r"\. Run pip install .* under 7\.5"),
        (["cupy-cuda13x", "cupy-cuda12x"], "pip uninstall cupy-cuda12x cupy-cuda13x, and then pip"),
    ],
)
def test_a_second_cupy_is_never_advised(installed, repair, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr("importlib.metadata.packages_distributions", lambda: {"cupy": installed})
    with pytest.raises(ImportError, match=repair):
        dp.PCN([2, 2], device="cuda")


def test_cuda_13_on_an_old_gpu_is_named(monkeypatch):
    runtime = SimpleNamespace(
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda _: {"major": 7, "minor": 0},
        runtimeGetVersion=lambda: 13000,
    )
    cupy = SimpleNamespace(**dict.fromkeys(("zeros", "ndarray", "asnumpy", "asarray")))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(runtime=runtime))
    with pytest.raises(RuntimeError, match=r"capability 7\.0.*cupy-cuda12x"):
        dp.PCN([2, 2], device="cuda")
