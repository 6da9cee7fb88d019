"""Products in bfloat16 pieces: on the processor's matrix unit, or if it has none, an emulator."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import deepity as dp
from deepity.backends.cpu import CPUBackend, Target, matrix_unit, pieces, split_products
from deepity.backends.cpu.jit import Linker
from tests.support import emulated_matrix_unit
from tests.support.compare import assert_close, assert_identical
from tests.support.programs import evaluate

pytestmark = pytest.mark.filterwarnings("ignore:With steps=")

HOST = Target.host()
# Compiled code is kept for each target, so the emulator's differs from every other.
EMULATED = replace(HOST, vector_bytes=64, registers=32, first_cache=2**15 + 64)
HAS_UNIT = matrix_unit.is_usable(HOST)


@pytest.fixture(autouse=True)
def small_products_too(monkeypatch):
    monkeypatch.setattr(pieces, "LEAST_WIDTH", 64)
    monkeypatch.setitem(pieces.LEAST_ROWS, pieces.PIECES, 32)


@pytest.fixture
def emulator(monkeypatch):
    if not HOST.is_x86:
        pytest.skip("the unit is x86's")
    monkeypatch.setattr(matrix_unit, "is_usable", lambda target: target == EMULATED)
    monkeypatch.setattr(matrix_unit, "instruction", emulated_matrix_unit.instruction)
    return CPUBackend(1, EMULATED)


@pytest.fixture
def unit(request):
    return CPUBackend(3) if HAS_UNIT else request.getfixturevalue("emulator")


@pytest.fixture
def used(monkeypatch):
    """The routines that have been bound."""
    routines, closure = set(), Linker.closure
    monkeypatch.setattr(Linker, "closure", lambda *x, **k: routines.add(x[1]) or closure(*x, **k))
    return routines


def multiplied(device, x, weights):
    net = dp.PCN([dp.Linear(*weights.shape, bias=False)], device=device).configure(seed=0)
    net.load_state_dict({"0.weight": weights.T})
    return net.predict(x)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return (rng.standard_normal(shape, np.float32) for shape in shapes)


@pytest.mark.parametrize(
    ("rows", "terms", "columns"),
    [(96, 96, 64), (109, 131, 70), (177, 160, 96), (97, 600, 97), (161, 97, 650)],
)
def test_a_product_is_as_exact_as_float32s(rows, terms, columns, unit, used):
    x, weights = normal((rows, terms), (terms, columns))
    exact = x.astype(float) @ weights.astype(float)
    error = multiplied(unit, x, weights) - exact
    assert split_products.product in used
    assert np.linalg.norm(error) < np.linalg.norm(x @ weights - exact) * 1.2
    # Pieces that were all cut short would shrink it by 4e-8.
    assert abs((error * exact).sum() / (exact**2).sum()) < 1.5e-8


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e30])
def test_the_pieces_of_either_operand_add_up_to_it(scale, unit):
    (x,), identity = normal((96, 96)), np.eye(96, dtype=np.float32)
    x *= scale
    np.testing.assert_array_equal(multiplied(unit, x, identity), x)
    np.testing.assert_array_equal(multiplied(unit, identity, x), x)


def dense(*widths):
    return [x for m, n in pairwise(widths) for x in (dp.Linear(m, n), dp.TanH())][:-1]


IMAGES = [
    *(dp.Convolution(70, 3, 3), dp.TanH(), dp.Convolution(65, 3, 3, 3, 2, 1, 1), dp.TanH()),
    *(dp.Convolution(128, 1, 1), dp.TanH(), dp.Convolution(130, 1, 1, 2, 2), dp.TanH()),
    *(dp.Flatten(), dp.Linear(520, 5)),
]
NETWORKS = {
    "dense": (dense(170, 129, 200, 5), (170,), 131, {}),
    "incremental": (dense(9, 128, 130, 5), (9,), 97, {"use_ipc": True}),
    "images": (IMAGES, (2, 9, 8), 34, {}),
}


def trained(name, **settings):
    layers, shape, rows, options = NETWORKS[name]
    net = dp.PCN(layers, input_shape=shape, **settings)
    net.configure(seed=0, inference_rate=0.05, optimizer=dp.SGD(), learning_rate=0.05, **options)
    X, Y = normal((rows, *shape), (rows, 5))
    before = net.state_dict()
    for count in (rows, 3, rows - 1):
        net.train_step(X[:count], Y[:count], 6)
    if options:  # incremental PC has no one gradient
        return {key: x - before[key] for key, x in net.state_dict().items()}
    return net.gradients(X, Y, 6)


@pytest.mark.parametrize("name", NETWORKS)
def test_training_matches_the_interpreter(name, unit, used):
    expected = trained(name, fuse=False, dtype="float64")
    assert_close(trained(name, device=unit), expected, 1e-3 if name == "incremental" else 3e-5)
    assert {split_products.product, split_products.outer} <= used


@pytest.mark.skipif(not HAS_UNIT, reason="the emulator has one thread")
@pytest.mark.parametrize("name", NETWORKS)
def test_the_number_of_threads_changes_no_bit(name):
    assert_identical(*(trained(name, device=CPUBackend(threads)) for threads in (1, 5)))


@pytest.mark.parametrize(("frames", "rows"), [(9, 33), (17, 129)])
def test_a_gradient_through_time_sums_every_frame(frames, rows, unit, used):
    X, Y = normal((frames, rows, 3), (rows, 5))
    layers = [dp.Linear(3, 128), dp.Merger("h"), dp.TanH(), dp.Linear(128, 128), dp.Splitter("h")]
    nets = (
        dp.FeedbackNet([*layers, dp.Linear(128, 5)], **settings).configure(seed=0)
        for settings in ({"device": unit}, {"fuse": False, "dtype": "float64"})
    )
    assert_close(*(net.gradients(X, Y, sequence=True) for net in nets), 1e-5)
    assert split_products.outer in used


@pytest.mark.parametrize(("hidden", "least", "most"), [(3, 2e-4, 1e-2), (15, 2e-6, 2e-4)])
def test_mixed_precision_takes_one_piece_or_at_depth_two(hidden, least, most, unit):
    X, Y = normal((48, 9), (48, 5))
    exact, mixed = (
        dp.PCN(dense(9, *[96] * hidden, 5), device=unit, dtype=dtype)
        .configure(seed=0, inference_rate=0.3)
        .gradients(X, Y, hidden + 1)
        for dtype in ("float32", "mixed")
    )
    errors = [np.linalg.norm(mixed[key] - g) / np.linalg.norm(g) for key, g in exact.items()]
    assert least < max(errors) < most


@pytest.mark.skipif(not HAS_UNIT, reason="needs AMX")
def test_the_emulator_agrees_with_the_unit(request):
    x, weights = normal((109, 131), (131, 70))
    real = multiplied("cpu", x, weights)
    assert_close(multiplied(request.getfixturevalue("emulator"), x, weights), real, 1.5e-7)


def test_no_nan_is_lost_in_rounding(unit):
    x, weights = normal((96, 96), (96, 64))
    weights.view(np.uint32)[5, 7] = 0x7FFFFFFF
    found = evaluate(unit, lambda x, w: {"y": x @ w}, [x], [weights], "float32")["y"]
    assert np.isnan(found).sum() == 96


def test_a_few_rows_split_no_weights(unit, used):
    x, weights = normal((31, 96), (96, 64))
    assert_close(multiplied(unit, x, weights), x @ weights, 1e-6)
    assert not used & {pieces.split, split_products.product}
