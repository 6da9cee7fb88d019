"""bfloat16 products: the processor's own where it has them, and otherwise emulated."""

from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

import deepity as dp
from deepity.backends.cpu import CPUBackend, Target, tiles
from deepity.backends.cpu.jit import Jit, Linker
from tests.support.compare import assert_identical

HOST = Target.host()
BFLOAT16 = CPUBackend(target=replace(HOST, bfloat16=HOST.bfloat16 or "emulated"))

DENSE = (
    dp.Linear(50, 131),
    dp.Sigmoid(),
    dp.Linear(131, 33),
    dp.TanH(),
    dp.Linear(33, 70),
    dp.TanH(),
    dp.Linear(70, 5),
)
IMAGES = (
    dp.Convolution(37, 3, 3),
    dp.TanH(),
    dp.Convolution(40, 3, 2, 2, 1, 1, 0),
    dp.TanH(),
    dp.Flatten(),
    dp.Linear(240, 5),
)


def gradients(layers, shape, **settings):
    rng = np.random.default_rng(0)
    net = dp.PCN(*layers, input_shape=shape, **settings).configure(seed=0, inference_rate=0.05)
    return net.gradients(rng.random((11, *shape)), rng.normal(size=(11, 5)), 12)


@pytest.mark.parametrize(("layers", "shape"), [(DENSE, (50,)), (IMAGES, (2, 7, 5))])
def test_every_gradient_is_within_one_percent(layers, shape, schedule):
    exact = gradients(layers, shape, schedule=schedule)
    mixed = gradients(layers, shape, schedule=schedule, dtype="mixed", device=BFLOAT16)
    errors = [np.linalg.norm(mixed[key] - g) / np.linalg.norm(g) for key, g in exact.items()]
    assert 1e-4 < max(errors) < 1e-2


def test_without_bfloat16_mixed_is_float32():
    plain = CPUBackend(target=replace(HOST, bfloat16=None))
    assert_identical(gradients(DENSE, (50,), dtype="mixed", device=plain), gradients(DENSE, (50,)))


def test_a_processor_with_bfloat16_gets_its_instruction(monkeypatch):
    zen = Target("x86_64-unknown-linux-gnu", "znver4", "", 64, 32, "native")
    cross, assembly = Jit(HOST, 4), []
    cross.target = zen
    monkeypatch.setattr(
        cross,
        "compile",
        lambda source, names: (
            assembly.append(zen.machine().emit_assembly(llvm.parse_assembly(source))) or [0]
        ),
    )
    linker = Linker(cross)
    linker.closure(
        tiles.tiles, vectors=4, heights=(6, 4, 2, 1), terms=1, packed=True, fetch_both=False
    )
    linker.link()
    assert assembly[0].count("vdpbf16ps") == 4 * (6 + 4 + 2 + 1)
