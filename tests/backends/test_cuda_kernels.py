"""Every CUDA routine against the interpreter: on a GPU, or built for the host."""

import math
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import deepity as dp
from deepity import ops
from deepity.backends.cuda import routines, schedule
from deepity.backends.cuda.routines import Fold
from deepity.backends.cuda.source import OPTIONS
from deepity.compiler.autodiff.through_time import through_time
from deepity.compiler.trace.batch import batch_sum, normal, spread
from deepity.compiler.trace.images import avg_pool2d, conv2d, max_pool2d
from deepity.compiler.trace.loops import Scan
from tests.support.compare import TOLERANCE, assert_close
from tests.support.programs import evaluate, with_gradients

PLAIN = dp.ArrayBackend(np)


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def assert_agree(backend, function, batched, shared=(), dtype="float64", steps=0):
    given = function, arrays(*batched), arrays(*shared)
    results = evaluate(backend, *given, dtype, steps)
    for name, expected in evaluate(PLAIN, *given, "float64", steps).items():
        assert_close(results[name], expected, TOLERANCE.get(dtype, 3e-3))


@pytest.fixture
def use(monkeypatch):
    """Overrule the cost model: every launch is grouped, or every one that can be is persistent."""

    def use(form, routine=None):
        monkeypatch.setattr(schedule, "LAUNCH_CYCLES", {"grouped": -1e9, "persistent": 1e9}[form])
        if routine:
            monkeypatch.setattr(schedule, "fastest", routine)
            monkeypatch.setattr(schedule, "folds", lambda problem: [Fold(problem, 4)])

    return use


def sliced(slices):
    return lambda problem, *_: Fold(problem, slices)


def tiled(height, width, splits, bundle, stages, low_precision=False):
    def routine(problem, limits, _):
        problem = replace(problem, low_precision=low_precision)
        options = [
            replace(tiles, stages=min(stages, tiles.stages))
            for tiles in routines.tilings(problem, limits)
            if (tiles.height, tiles.width, tiles.splits) == (height, width, splits)
        ]
        if len(options) > 1:
            return replace(options[0], bundle=bundle)
        return options[0] if options else Fold(problem)

    return routine


PRIMITIVE_SHAPES = [(3, 3, 5, 4), (3, 9)], [(6, 3, 3, 2), (37, 9)]


def every_primitive(x, v, kernels, w):
    image = ops.tanh(conv2d(x, kernels, (2, 1), (1, 2)) / 5)
    pooled = max_pool2d(image, 3, 2, 1) + avg_pool2d(image, 3, 2, 1)
    mixed = ops.softmax(pooled.reshape(None, -1)[:, 3:40] @ w) + ops.erf(v) * ops.sigmoid(v)
    return ops.clip(mixed, -0.2, 0.9) / ops.sqrt(1 + abs(v)) + ops.log(2 + ops.cos(v)) * (v >= 0)


@pytest.mark.parametrize(
    ("form", "slices", "dtype"),
    [("grouped", 1, "float32"), ("grouped", 64, "float64"), ("persistent", 4, "float32")],
)
def test_folds(form, slices, dtype, use, gpu):
    use(form, sliced(slices))
    assert_agree(gpu, with_gradients(every_primitive), *PRIMITIVE_SHAPES, dtype)


def attention_and_depthwise(x, v, table, kernels):
    tokens = (v > 0) + 2 * (v > 1)
    image = conv2d(x, kernels, (2, 1), 1, groups=5)
    return ops.tanh(image.mT @ image)[:, :, :3, :3].reshape(None, 9, 5).mT @ table[tokens]


@pytest.mark.parametrize(("form", "slices"), [("grouped", 8), ("persistent", 4)])
def test_products_of_samples_lookups_and_depthwise(form, slices, use, gpu):
    use(form, sliced(slices))
    shapes = [(3, 5, 6, 7), (3, 9)], [(4, 7), (5, 1, 3, 2)]
    given = with_gradients(attention_and_depthwise)
    assert_agree(gpu, given, *shapes, "float32")


def products(x, v, kernels, w):
    image = ops.tanh(conv2d(x, kernels, 2, 1) / 10)
    return image * spread(ops.sum(ops.tanh(v @ w / 10), 1), image)


TILINGS = {
    "smallest": (tiled(32, 32, 1, 0, 4), "float32"),
    "split": (tiled(64, 32, 3, 0, 3), "float64"),
    "by position": (tiled(64, 64, 2, 1, 2), "float32"),
    "tall bundles": (tiled(128, 32, 1, 8, 4), "float32"),
    "largest": (tiled(128, 64, 1, 0, 3), "float64"),
    "tensor cores": (tiled(32, 32, 2, 3, 4, low_precision=True), "mixed"),
    "large tensor cores": (tiled(128, 64, 1, 0, 4, low_precision=True), "mixed"),
}


@pytest.mark.parametrize("tiling", TILINGS)
def test_tiles(tiling, use, gpu):
    routine, dtype = TILINGS[tiling]
    use("grouped", routine)
    shapes = [(37, 7, 4, 3), (37, 270)], [(34, 7, 3, 3), (270, 67)]
    assert_agree(gpu, with_gradients(products), *shapes, dtype)


def products_of_heads(a, b):
    return ops.tanh(a @ b / 10)


@pytest.mark.parametrize("tiling", ["smallest", "split", "largest"])
def test_tiles_of_heads(tiling, use, gpu):
    routine, dtype = TILINGS[tiling]
    use("grouped", routine)
    assert_agree(
        gpu, with_gradients(products_of_heads), [(2, 3, 37, 70), (2, 3, 70, 35)], (), dtype
    )


def recurrence(x, w):
    loop = Scan()
    z = loop.carry({"z": x})["z"]
    following = ops.tanh(z @ w / 4 + spread(loop.step, z) / 9)
    loss = ops.sum(following * x, 1)
    gradients = through_time(loop, {z.node: following.node}, loss, {"dw": w, "dx": x})
    return gradients | {"frames": loop.record(z)} | loop.close({"z": following})


@pytest.mark.parametrize("way", ["persistent", "tiles", "cuBLAS"])
def test_loops_and_frames(way, use, gpu, monkeypatch):
    monkeypatch.setattr(routines, "LIBRARY_WORK", 1 if way == "cuBLAS" else math.inf)
    monkeypatch.setattr(routines, "LIBRARY_ROWS", 1)
    use(
        "persistent" if way == "persistent" else "grouped",
        TILINGS["split"][0] if way == "tiles" else None,
    )
    for steps in (0, 3):
        assert_agree(gpu, recurrence, [(5, 19)], [(19, 19)], steps=steps)


def test_a_loop_may_mix_persistent_launches_with_sums_over_the_batch(use, gpu):
    def centring(x, w):
        loop = Scan(reverse=True)
        now = loop.carry({"x": x, "w": w})
        moved = now["x"] - now["w"] + spread(loop.step, x)
        return loop.close({"x": moved, "w": batch_sum(moved) / 50})

    use("persistent")
    assert_agree(gpu, centring, [(21, 19)], [(19,)], steps=5)


def noise(keys):
    drawn = normal((9,), keys, 3, 1)
    tails = ops.where(drawn > 1, math.inf, ops.where(drawn < -1, math.nan, -math.inf))
    return {"noise": drawn, "largest": ops.maximum(tails, 0), "finite": ops.isfinite(tails)}


def test_noise_and_numbers_that_are_not_finite(gpu):
    keys = [np.random.default_rng(0).integers(2**24, size=(5, 2)).astype(float)]
    results = evaluate(gpu, noise, keys)
    for name, expected in evaluate(PLAIN, noise, keys).items():
        np.testing.assert_allclose(results[name], expected, rtol=1e-12)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    ("tiling", "architecture"), [("tensor cores", "sm_90"), ("split", "sm_75")]
)
def test_the_kernels_compile_for_a_gpu(tiling, architecture, use, emulated, tmp_path):
    routine, dtype = TILINGS[tiling]
    sources = {}
    emulated.device.compile = lambda new: {x: sources.setdefault(x) for x in new}
    emulated.device.launch = lambda *_: None
    given = [arrays(*shapes) for shapes in PRIMITIVE_SHAPES]
    for form in ("persistent", "grouped"):
        use(form, routine)
        evaluate(emulated, with_gradients(every_primitive), *given, dtype)
    heads = arrays((2, 3, 37, 70), (2, 3, 70, 35))
    evaluate(emulated, with_gradients(products_of_heads), heads, dtype=dtype)
    evaluate(emulated, noise, arrays((5, 2)), dtype=dtype)
    text = "".join(
        f"namespace kernel{i} {{{source.replace('KERNEL entry', f'KERNEL entry{i}')}}}\n"
        for i, source in enumerate(sources)
    )
    assert "persistent<Routines>" in text
    for name in ("Product", "Outer", "SampleProduct", "SampleOuter"):
        assert f"Tiles<{name}Operands" in text
    path = tmp_path / "kernels.cu"
    path.write_text(text)
    command = "nvcc", f"-arch={architecture}", "-cubin", *OPTIONS, path, "-o", tmp_path / "kernels"
    subprocess.run(command, check=True)
