"""The CUDA back end as networks use it: on a GPU, or with the host standing in for one."""

import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import deepity as dp
from deepity.backends.cuda import schedule
from deepity.backends.cuda.routines import Fold, tilings
from tests.support.compare import TOLERANCE, assert_close, assert_identical
from tests.support.graphs import stack

pytestmark = pytest.mark.filterwarnings("ignore:With steps=")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 33)).astype(np.float32), RNG.normal(size=(40, 5)).astype(np.float32)


def network(device, depth=1, width=33, **settings):
    hidden = stack(depth, width, dp.TanH())
    layers = dp.Linear(33, width), *hidden, dp.TanH(), dp.Linear(width, 5)
    net = dp.PCN(*layers, device=device, **settings)
    return net.configure(seed=0, optimizer="SGD", learning_rate=0.01, inference_rate=0.05)


@pytest.fixture(params=["grouped", "persistent"])
def form(request, monkeypatch):
    monkeypatch.setattr(schedule, "LAUNCH_CYCLES", -1e9 if request.param == "grouped" else 1e9)


def test_a_graph_follows_new_data_rates_steps_and_rows(gpu, form):
    def energies(net):
        for call, (rows, steps) in enumerate([(9, 3)] * 3 + [(4, 3), (9, 0), (12, 2), (9, 3)] * 2):
            net.set_learning_rate(0.01 * (1 + call % 3))
            net.set_inference_rate(0.02 * (1 + call % 2))
            yield net.train_step(X[call : call + rows], Y[call : call + rows], steps)

    ours, plain = network(gpu), network("cpu", fuse=False)
    assert_close(list(energies(ours)), list(energies(plain)), TOLERANCE["float32"])
    assert_close(ours.state_dict(), plain.state_dict(), TOLERANCE["float32"])


def test_settling_stops_where_the_interpreter_stops(gpu, form):
    ours, plain = (
        network(device, dtype="float64").settle({"input": X[:2], "output": Y[:2]}, tol=0.05)
        for device in (gpu, dp.ArrayBackend(np))
    )
    assert 16 < ours.steps == plain.steps < 200
    assert_close(ours.states, plain.states)


def test_errors_are_exactly_zero_until_they_arrive(gpu):
    gradients = network(gpu, depth=4, width=64).gradients(X, Y, 2)
    assert [bool(x.any()) for x in gradients.values()] == [False] * 6 + [True] * 6


def test_mixed_precision_keeps_small_errors(gpu, monkeypatch):
    def tiles_where_possible(problem, limits, _):
        return next(tilings(problem, limits), Fold(problem))

    monkeypatch.setattr(schedule, "fastest", tiles_where_possible)
    monkeypatch.setattr(schedule, "LAUNCH_CYCLES", -1e9)
    mixed, exact = (
        network(device, depth=3, dtype=dtype).gradients(X, Y, 6)
        for device, dtype in ((gpu, "mixed"), ("cpu", "float64"))
    )
    errors = [np.linalg.norm(mixed[key] - x) / np.linalg.norm(x) for key, x in exact.items()]
    assert 3e-5 < max(errors) < 5e-3


def test_rates_steps_and_fewer_rows_compile_nothing(emulated):
    net = network(emulated)
    net.train_step(X, Y, 3)
    compiled = set(emulated.device.sources)
    net.set_learning_rate(0.02)
    net.train_step(X[:7], Y[:7], 5)
    assert emulated.device.sources == compiled


def test_like_layers_share_their_code(emulated):
    network(emulated, depth=30).train_step(X[:2], Y[:2], 1)
    assert sum(source.count("struct Epilogue") for source in emulated.device.sources) < 60


def test_a_small_network_settles_in_one_launch_of_one_graph(emulated):
    net, device, launches = network(emulated), emulated.device, []
    for steps in (2, 9, 9, 9):
        device.launches = 0
        net.train_step(X[:4], Y[:4], steps)
        launches.append(device.launches)
    assert len(set(launches)) == 1
    assert launches[0] <= 12
    assert device.graphs == 1


def test_too_little_memory_is_refused_and_nothing_is_lost(emulated):
    net = network(emulated)
    before, emulated.device.memory = net.state_dict(), 60_000
    with pytest.raises(MemoryError, match=r"the GPU has 6e-05 GB free\. Use a smaller batch"):
        net.train_step(X, Y, 2)
    assert_identical(net.state_dict(), before)
    assert net.train_step(X[:2], Y[:2], 2) > 0


def test_an_array_too_large_to_index_is_refused(emulated, monkeypatch):
    monkeypatch.setattr("deepity.backends.cuda.executable.MOST_PACKS", 300)
    with pytest.raises(MemoryError, match="may have 1,200 elements"):
        network(emulated).train_step(X, Y, 2)


def test_without_cupy_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "deepity.backends.cuda.device", raising=False)
    with pytest.raises(ImportError, match=r'pip install "cupy-cuda13x\[ctk\]"'):
        network("cuda")


def test_without_a_driver_the_error_says_what_to_check(monkeypatch):
    class RuntimeFailure(Exception):
        pass

    def fail():
        raise RuntimeFailure("cudaErrorInsufficientDriver")

    runtime = SimpleNamespace(getDeviceCount=fail, CUDARuntimeError=RuntimeFailure)
    cupy = SimpleNamespace(**dict.fromkeys(("zeros", "ndarray", "asnumpy", "asarray")))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(runtime=runtime))
    monkeypatch.setitem(sys.modules, "deepity.backends.cuda.device", None)
    del sys.modules["deepity.backends.cuda.device"]
    with pytest.raises(RuntimeError, match=r"InsufficientDriver.*nvidia-smi"):
        network("gpu")


@pytest.mark.parametrize("name", ["cuda:", "cuda:-1", "cuda:one", "tpu"])
def test_other_device_names_are_refused(name):
    with pytest.raises(ValueError, match='"cuda:N"'):
        network(name)


def test_a_missing_gpu_is_named(cupy):
    with pytest.raises(ValueError, match=r'no device "cuda:99"\. Choose from "cuda:0"'):
        network("cuda:99")


def test_a_full_gpu_gives_advice(cupy):
    pool = cupy.cuda.MemoryPool()
    pool.set_limit(size=2**16)
    with cupy.cuda.using_allocator(pool.malloc), pytest.raises(MemoryError, match="smaller batch"):
        network("cuda", width=300)


def test_training_goes_on_across_devices_and_checkpoints(cupy, tmp_path):
    def adam(device):
        return dp.PCN(dp.Linear(33, 9), dp.TanH(), dp.Linear(9, 5), device=device).configure(seed=0)

    moved, still = adam("cpu"), adam("cpu")
    for device in ("cuda", "cpu", "cuda:0"):
        moved.train_step(X, Y, 3)
        moved.to(device).train_step(X, Y, 3)
        moved.save(tmp_path / "net")
        moved = dp.load(tmp_path / "net", device="cpu" if device == "cuda" else "cuda")
    for _ in range(6):
        still.train_step(X, Y, 3)
    assert_close(moved.state_dict(), still.state_dict(), TOLERANCE["float32"])


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("form", ["cupy", "strided float64", "torch", "torch bfloat16"])
def test_gpu_arrays_stay_on_the_gpu(form, fuse, cupy, monkeypatch):
    convert = {
        "cupy": cupy.asarray,
        "strided float64": lambda x: cupy.asarray(x, np.float64).repeat(2, 1)[:, ::2],
        "torch": lambda x: torch.tensor(x, device="cuda", requires_grad=True),
        "torch bfloat16": lambda x: torch.tensor(x, device="cuda", dtype=torch.bfloat16),
    }[form]
    x, y = np.round(4 * X) / 4, np.round(4 * Y) / 4
    net, twin = network("cuda", fuse=fuse), network("cpu")
    given = convert(x), convert(y)
    monkeypatch.setattr(type(net._executor.workspace), "to_numpy", None)
    monkeypatch.setattr("deepity.runtime.samples.real_array", None)
    energy, outputs = net.train_step(*given, 3), net.predict(given[0])
    monkeypatch.undo()
    assert energy == pytest.approx(twin.train_step(x, y, 3), rel=1e-5)
    assert isinstance(outputs, cupy.ndarray)
    assert_close(outputs.get(), twin.predict(given[0]), TOLERANCE["float32"])
    assert isinstance(net.predict(x), np.ndarray)


def feedback_network(device):
    layers = dp.Linear(33, 5), dp.Merger("s", dp.Linear(5, 5)), dp.TanH(), dp.Splitter("s")
    return dp.FeedbackChain(*layers, device=device).configure(seed=0, optimizer="SGD")


def trained_in_time(net, x, y):
    frames = np.stack([x, 2 * x, -x])
    net.train_step(sequence=frames, Y=np.stack([y, y, y]), loss_at="all", truncate=2)
    net.fit(sequence=frames, Y=y, validation=(frames, y), progress=False)
    return net.run(sequence=frames)


CALLS = {
    "generate": (network, lambda net, x, y: net.generate(y, 3)),
    "class_energies": (network, lambda net, x, y: net.class_energies(x, 3)),
    "one sample": (network, lambda net, x, y: net.predict(x[0])),
    "long predict": (network, lambda net, x, y: net.predict(np.tile(x, (110, 1)))),
    "settle": (
        network,
        lambda net, x, y: net.settle(
            {"input": x, "output": y}, 3, {"input": x > 0}, record=True, learn=True
        ).history["h1"],
    ),
    "step": (feedback_network, lambda net, x, y: net.step(net.initial_state(len(x)), x)[1]),
    "sequences": (feedback_network, trained_in_time),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_call_takes_and_gives_cupy_arrays(name, cupy):
    make, call = CALLS[name]
    result = call(make("cuda"), cupy.asarray(X), cupy.asarray(Y))
    assert_close(result.get(), call(make("cpu"), X, Y), TOLERANCE["float32"])


@pytest.mark.parametrize("where", ["host", "gpu"])
def test_fit_agrees_with_the_cpu(where, cupy):
    place, labels = (np.asarray, cupy.asarray)[where == "gpu"], Y.argmax(1)
    ours, theirs = (
        net.fit(put(X), put(labels), 3, 4, batch_size=7, validation=(put(X), put(labels)))
        for net, put in ((network("cuda"), place), (network("cpu"), np.asarray))
    )
    for name in ("energy", "val_mse", "val_accuracy"):
        assert_close(ours[name], theirs[name], TOLERANCE["float32"])


def test_bad_gpu_arrays_are_refused_as_on_the_host(cupy):
    net, spoiled = network("cuda"), cupy.asarray(X)
    spoiled[3, 1] = np.nan
    before = net.state_dict()
    with pytest.raises(ValueError, match=r"X has a NaN.* row 3"):
        net.train_step(spoiled, cupy.asarray(Y), 2)
    with pytest.raises(ValueError, match="class 5 in row 5"):
        net.train_step(cupy.asarray(X), cupy.arange(40), 2)
    assert_identical(net.state_dict(), before)


def test_other_streams_and_threads_give_the_same_bits(cupy):
    def train(net, streams):
        for call in range(6):
            with streams[call % len(streams)]:
                net.train_step(cupy.asarray(X) + call, cupy.asarray(Y), 4)

    nets = [network("cuda") for _ in range(3)]
    train(nets[0], [cupy.cuda.Stream.null])
    threads = [
        threading.Thread(
            target=train, args=(net, [cupy.cuda.Stream(non_blocking=True) for _ in "ab"])
        )
        for net in nets[1:]
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for net in nets[1:]:
        assert_identical(net.state_dict(), nets[0].state_dict())


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("rows", "width"), [(250, 515), (300, 1500)])
def test_networks_large_enough_for_tiles_and_cublas(rows, width, dtype, cupy):
    x, y = RNG.normal(size=(rows, 33)), RNG.normal(size=(rows, 5))
    ours, plain = (network("cuda", 1, width, dtype=dtype, fuse=fuse) for fuse in (True, False))
    for _ in range(3):
        assert_close(ours.gradients(x, y, 5), plain.gradients(x, y, 5), TOLERANCE[dtype])
