"""Products in 16-bit integers."""

from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

import deepity as dp
from deepity.backends.cpu import CPUBackend, Target, tiles
from deepity.backends.cpu.jit import Jit, linking

HOST = Target.host()
needs_avx2 = pytest.mark.skipif(not HOST.has("avx2"), reason="needs a processor with AVX2")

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
    dp.Convolution(64, 1, 1, 2, 1),
    dp.TanH(),
    dp.Flatten(),
    dp.Linear(256, 5),
)


@pytest.fixture(autouse=True)
def no_matrix_unit(monkeypatch):
    monkeypatch.setattr("deepity.backends.cpu.matrix_unit.is_usable", lambda target: False)


def gradients(layers, shape, **settings):
    rng = np.random.default_rng(0)
    net = dp.PCN(*layers, input_shape=shape, **settings).configure(seed=0, inference_rate=0.05)
    return net.gradients(rng.random((11, *shape)), rng.normal(size=(11, 5)), 12)


@needs_avx2
@pytest.mark.parametrize(("layers", "shape"), [(DENSE, (50,)), (IMAGES, (2, 7, 5))])
def test_every_gradient_is_within_one_percent(layers, shape, schedule, monkeypatch):
    monkeypatch.setattr("deepity.backends.cpu.integers.LEAST_WORK", 1)
    exact = gradients(layers, shape, schedule=schedule)
    mixed = gradients(layers, shape, schedule=schedule, dtype="mixed")
    errors = [np.linalg.norm(mixed[key] - g) / np.linalg.norm(g) for key, g in exact.items()]
    assert 1e-5 < max(errors) < 1e-2


@needs_avx2
@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e15])
def test_no_sum_overflows_when_every_term_agrees(scale, monkeypatch):
    monkeypatch.setattr("deepity.backends.cpu.integers.LEAST_WORK", 1)

    def settled(dtype):
        layers = [dp.Linear(m, n, bias=False) for m, n in [(3, 2000), (2000, 40)]]
        net = dp.PCN(layers, dtype=dtype).configure(inference_rate=0.1)
        net.load_state_dict(
            {"0.weight": np.zeros((2000, 3)), "1.weight": np.full((40, 2000), 0.01)}
        )
        clamp = {"input": np.zeros((2, 3)), "output": np.full((2, 40), scale)}
        return net.settle(clamp, 5).states["h1"] / scale

    np.testing.assert_allclose(settled("mixed"), settled("float64"), rtol=2e-3)


def test_without_avx2_mixed_is_float32():
    plain = CPUBackend(target=replace(HOST, features=HOST.features.replace("+avx2", "-avx2")))
    assert not plain.workspace("mixed").low_precision or HOST.vector_bytes == 64
    assert not CPUBackend().workspace("float32").low_precision


@pytest.mark.parametrize(
    ("cpu", "feature", "size", "instruction"),
    [
        ("znver4", "+avx512vnni", 64, "vpdpwssd"),
        ("skylake-avx512", "", 64, "vpmaddwd"),
        ("alderlake", "+avxvnni", 32, "vpdpwssd"),
    ],
)
def test_each_processor_gets_its_instruction(cpu, feature, size, instruction, monkeypatch):
    target = Target("x86_64-unknown-linux-gnu", cpu, feature, size, size // 2)
    cross, assembly = Jit(HOST, 4), []
    cross.target = target

    def assemble(source, names):
        assembly.append(target.machine().emit_assembly(llvm.parse_assembly(source)))
        cross.addresses.update(dict.fromkeys(names, 0))

    monkeypatch.setattr(cross, "compile", assemble)
    with linking(cross) as linker:
        linker.closure(
            tiles.tiles,
            0,
            vectors=2,
            heights=(6,),
            terms=1,
            row_sums=2,
            packed=True,
            fetch_both=False,
        )
    assert instruction in assembly[0]
