from dataclasses import replace
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import pytest
from scipy import special

import deepity as dp
from deepity.backends.cpu import CPUBackend, Target, moves
from deepity.backends.cpu import threads as pool
from deepity.backends.cpu.jit import Jit, Linker, linking
from deepity.backends.cpu.threads import LOCKS, default_threads, work
from deepity.compiler.trace import elementwise
from deepity.rules.pc.programs import training_step
from tests.support.compare import assert_close
from tests.support.graphs import stack
from tests.support.programs import evaluate

X = np.random.default_rng(0).normal(size=(12, 20))


def network(depth=1, width=20, **settings):
    layers = [
        dp.Linear(20, width),
        *stack(depth, width, dp.GeLU()),
        dp.Linear(width, 20),
    ]
    return dp.PCN(*layers, **settings).configure(seed=0, inference_rate=0.05)


@pytest.fixture
def compiled(monkeypatch):
    names, compile = [], Jit.compile
    monkeypatch.setattr(
        Jit, "compile", lambda jit, ir, new: names.extend(new) or compile(jit, ir, new)
    )
    return names


def test_rates_steps_and_rows_compile_nothing_and_layers_share_their_code(compiled):
    net = network(depth=4)
    net.train_step(X, X, 12)
    compiled.clear()
    net.set_learning_rate(0.02)
    net.set_inference_rate(0.03)
    net.train_step(np.tile(X, (3, 1)), np.tile(X, (3, 1)), 9)
    assert compiled == []
    for depth in (9, 11):
        compiled.clear()
        network(depth).train_step(X, X, 12)
        assert len(compiled) <= 2  # the kernels that span all the layers, such as their sum


def test_every_routine_compiles_for_neon(monkeypatch):
    arm = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 16, 32)
    machine, assembly = arm.machine(), []

    def assemble(jit, source, names):
        assembly.append(machine.emit_assembly(llvm.parse_assembly(source)))
        jit.addresses.update(dict.fromkeys(names, 0))

    cross = Jit(Target.host(), 4)
    cross.target = arm
    monkeypatch.setattr(Jit, "compile", assemble)
    monkeypatch.setattr("deepity.backends.cpu.runner.jit_for", lambda *_: cross)
    monkeypatch.setattr("deepity.backends.cpu.runner._Entry", lambda _: lambda *_: None)
    monkeypatch.setattr("deepity.backends.cpu.runner.POOL.hire", lambda *_: None)
    network(device=CPUBackend(2, arm)).train_step(X, X, 2)
    with linking(cross) as linker:
        linker.closure(work, 0, LOCKS)
    for instruction in ("fmla", "FPCR", "isb"):
        assert instruction in "".join(assembly)


def test_the_callers_denormals_survive():
    network().train_step(X, X, 2)
    assert np.float32(1e-38) * np.float32(0.01) > 0


def test_omp_num_threads_caps_the_threads(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(6), raising=False)
    for value, expected in {"1": 1, "4,2": 4, "99": 6, "": 6}.items():
        monkeypatch.setenv("OMP_NUM_THREADS", value)
        assert default_threads() == expected


@pytest.mark.parametrize(("rows", "width"), [(1, 9001), (3, 4099), (700, 13), (9000, 1)])
def test_threads_copy_large_rows_as_numpy_does(rows, width):
    values = np.random.default_rng(0).random((rows, width))
    misaligned = np.frombuffer(b"_" + values.tobytes(), offset=1).reshape(values.shape)
    for given in (values, misaligned, np.asfortranarray(values), values[::-1].copy()[::-1]):
        copied = evaluate(CPUBackend(2), lambda x: {"y": x + 1}, [given])["y"]
        np.testing.assert_array_equal(copied, values + 1)


def test_a_query_sees_every_change_of_the_weights():
    fused, plain = network(), network(fuse=False)
    changes = [
        lambda net: None,
        lambda net: net.train_step(X, X, 4),
        lambda net: net.load_state_dict({key: -w for key, w in net.state_dict().items()}),
    ]
    for change in changes * 2:
        change(fused), change(plain)
        for rows in (X, X[:1]):
            ours, theirs = (
                net.settle({"input": rows, "output": rows}, 4) for net in (fused, plain)
            )
            assert_close(ours.errors["h1"], theirs.errors["h1"], 1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"rule": "backprop"}, {"feedback": "direct"}, {"use_ipc": True}], ids=str
)
def test_few_rows_read_large_weights_untransposed(options, monkeypatch):
    monkeypatch.setattr("deepity.backends.cpu.dots.LEAST_WEIGHTS", 1)
    layers = [dp.Convolution(5, 2, 2), dp.Convolution(70, 2, 1), dp.TanH(), dp.Flatten()]
    layers += [dp.Linear(420, 101), dp.TanH(), dp.Linear(101, 67), dp.TanH(), dp.Linear(67, 20)]
    fused, plain = (
        dp.PCN(layers, input_shape=(1, 5, 3), dtype="float64", fuse=fuse).configure(
            seed=0, **options
        )
        for fuse in (True, False)
    )
    for rows in (1, 3, 12, 8):
        x, y = X[:rows, :15], X[:rows]
        assert_close(fused.train_step(x, y, 6), plain.train_step(x, y, 6), 1e-9)
        for asked in (slice(2), slice(None)):
            clamp = {"input": X[asked, :15], "output": X[asked]}
            assert_close(fused.settle(clamp, 6).states, plain.settle(clamp, 6).states, 1e-7)
    _, runners = fused._executor.programs[fused._model.signature]
    step, *_ = (x for recipe, x in runners.items() if training_step in recipe)
    assert len(step.calls.buffers.avoidable(True)) >= 2
    assert not step.calls.buffers.avoidable(False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("channels", "stride"), [(1, 1), (1, 2), (2, 2), (3, 1)])
def test_an_images_gradient_is_taken_by_dot_products(channels, stride, dtype):
    layers = [dp.Convolution(21, 3, 3, stride, stride, 1, 0), dp.TanH(), dp.GlobalAvgPool()]
    fused, plain = (
        dp.PCN(layers, input_shape=(channels, 13, 10), dtype=dtype, fuse=fuse).configure(seed=0)
        for fuse in (True, False)
    )
    images = np.random.default_rng(0).normal(size=(11, channels, 13, 10))
    for rows in (11, 1):
        assert_close(*(net.input_gradients(images[:rows]) for net in (fused, plain)), 1e-5)
    ((_, runners),) = fused._executor.programs.values()
    (runner,) = runners.values()
    lanes = Target.host().vector_bytes // np.dtype(dtype).itemsize
    assert len(runner.calls.buffers.avoidable(False)) == (2 * channels < lanes)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_saturating_functions_are_good_to_a_few_units_and_stay_in_range(dtype):
    small = np.geomspace(1e-30, 1, 1000)
    x = np.r_[np.linspace(-12, 12, 97_000), np.linspace(-80, 80, 1000), small, -small]
    x = x.astype(dtype).reshape(-1, 1000)
    for name in ("tanh", "small_tanh", "sigmoid", "erf"):
        ours = dp.PCN(
            dp.Function(getattr(elementwise, name)), input_shape=1000, dtype=dtype
        ).predict(x)
        exact = getattr(special, name.replace("sigmoid", "expit"), np.tanh)(x.astype(float))
        unit = np.finfo(dtype).eps * (1 if name == "erf" else np.abs(exact))
        assert (np.abs(ours - exact) <= 6 * unit).all()
        assert np.abs(ours).max() == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_a_value_taken_from_an_earlier_one_is_as_good(name, dtype):
    rng = np.random.default_rng(0)
    # On this grid their sum is exact. Rows of short moves alone take the quick way.
    was, by = rng.uniform(-1, 1, (2, 200, 64))
    sizes = np.geomspace(1e-4, 20, 200)[:, None]
    was, by = (np.round(x * 2**18) / 2**18 for x in (12 * was, sizes * by))
    op = getattr(elementwise, name)

    def resumed(was, by):
        return {"y": op.resumed(op(was), elementwise.Moved(was + by, was, by))}

    found = evaluate(CPUBackend(), resumed, [was, by], dtype=dtype)["y"]
    exact = getattr(special, name.replace("sigmoid", "expit"), np.tanh)(was + by)
    unit = np.finfo(dtype).eps * (exact if name == "sigmoid" else 1)
    assert (np.abs(found - exact) <= 6 * unit).all()
    assert np.abs(found).max() <= 1 + np.finfo(dtype).eps


@pytest.mark.parametrize("quicker", [1, 3])
def test_a_short_call_keeps_the_quicker_number_of_threads(quicker, monkeypatch):
    context, clock, used = SimpleNamespace(threads=3), SimpleNamespace(now=0), []
    monkeypatch.setattr(pool, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def run():
        used.append(context.threads)
        clock.now += 1 if context.threads == quicker else 2

    call = pool.Trials(run, context)
    for _ in range(1000):
        call()
    assert 950 < used.count(quicker) < 1000


def test_a_results_memory_is_used_again_only_once_nothing_refers_to_it():
    net = dp.PCN(dp.Linear(3, 200)).configure(seed=0)
    X = np.random.default_rng(0).normal(size=(300, 3))
    first = net.predict(X)
    address, corner, expected = first.ctypes.data, first[5:, ::2].T, first[5:, ::2].T.copy()
    del first
    second = net.predict(-X)
    np.testing.assert_array_equal(corner, expected)
    assert second.ctypes.data != address
    address = second.ctypes.data
    del second
    taken = np.empty((300, 200), np.float32)  # which would get that memory, had it been freed
    assert net.predict(X).ctypes.data == address != taken.ctypes.data


MOVES = {
    "slice": (lambda xp, x: x[:, :, 3:30], moves.take_columns),
    "join": (lambda xp, x: xp.concat([x[:, :, :5], x], axis=2), moves.take_columns),
    "corner": (lambda xp, x: x[:, 2:, 3:30], moves.take_runs),
    "transpose": (lambda xp, x: x @ xp.permute_dims(x, (0, 2, 1)), moves.take_upright),
    "rows": (lambda xp, x: x[:, 1::2], moves.take_rows),
    "reversal": (lambda xp, x: x[:, :, ::-1], moves.take),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", MOVES)
def test_rearrangements_move_whole_vectors_where_they_can(name, dtype, monkeypatch):
    (move, routine), used, closure = MOVES[name], set(), Linker.closure
    monkeypatch.setattr(Linker, "closure", lambda *x, **k: used.add(x[1]) or closure(*x, **k))
    x, w = np.random.default_rng(0).normal(size=(3, 21, 48)), np.eye(48)
    found = evaluate(CPUBackend(), lambda x, w: {"y": move(dp.ops, x @ w)}, [x], [w], dtype)
    assert_close(found["y"], move(np, x), 1e-6)
    assert routine in used


@pytest.mark.parametrize("width", [3, 16, 149])
def test_float64_samples_are_rounded_as_numpy_rounds_them(width):
    net = dp.PCN([dp.Linear(width, 5)], device=CPUBackend(3)).configure(seed=0)
    X = np.random.default_rng(0).normal(size=(301, width))
    for given in (X, np.asfortranarray(X), X[::2], X.astype(">f8")):
        np.testing.assert_array_equal(net.predict(given), net.predict(given.astype(np.float32)))


def attending(tokens, threads, **options):
    """A transformer with a small cache, and the same on the interpreter."""
    device = CPUBackend(threads, replace(Target.host(), second_cache=2**14))
    for settings in ({"device": device}, {"fuse": False}):
        layers = dp.models.transformer(7, 20, 2, 1)
        net = dp.PCN(layers, input_shape=tokens, dtype="float64", **settings)
        yield net.configure(seed=0, inference_rate=0.02, use_cross_entropy=True, **options)


def scores_held(net, tokens):
    """The samples and the rows of each buffer of scores, in the one program that it has run."""
    _, runners = net._executor.programs[net._model.signature]
    (runner,) = runners.values()
    buffers = runner.calls.buffers.buffers.values()
    return {
        x.array.shape[2:4] for x in buffers if x.type.kind and x.type[1:] == (2 * tokens, tokens)
    }


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("options", [{}, {"rule": "backprop"}], ids=str)
def test_attention_scores_are_held_for_a_block_of_samples_only(threads, options):
    fused, plain = attending(53, threads, **options)
    tokens = np.random.default_rng(0).integers(7, size=(2, 25, 53))
    for rows in (25, 1, 4, 2):
        assert_close(*(net.gradients(*tokens[:, :rows], 4) for net in (fused, plain)), 1e-9)
    assert max(samples for samples, _ in scores_held(fused, 53)) <= 3


@pytest.mark.parametrize("threads", [1, 3])
def test_a_prediction_holds_only_a_band_of_the_scores(threads):
    fused, plain = attending(53, threads)
    tokens = np.random.default_rng(0).integers(7, size=(9, 53))
    for rows in (1, 9, 2):
        assert_close(fused.predict(tokens[:rows]), plain.predict(tokens[:rows]), 1e-12)
    assert scores_held(fused, 53) == {(1, 24)}
