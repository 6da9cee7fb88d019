"""Embeddings, attention and the transformers that are made of them."""

import numpy as np
import pytest

import deepity as dp
from deepity.runtime.devices import backend_for
from tests.support.programs import evaluate, with_gradients
from tests.support.torch_layers import compare

CASES = [
    (dp.Embedding(131, 19), (5,)),
    (dp.Embedding(3, 1), (2, 3)),
    (dp.PositionEmbedding(), (5, 19)),
    (dp.Attention(3), (29, 21)),
    (dp.Attention(1, causal=True), (5, 35)),
    (dp.Attention(3, causal=True, rotary=True), (6, 18)),
    (dp.Attention(2, rotary=True), (1, 4)),
    (dp.Attention(3, causal=True), (3, 3)),
    (dp.Patches(7, 2), (3, 4, 6)),
    (dp.TokenMean(), (5, 7)),
]


@pytest.mark.parametrize(("fuse", "dtype"), [(False, "float64"), (True, "float32")])
@pytest.mark.parametrize(("layer", "shape"), CASES, ids=[type(x).__name__ for x, _ in CASES])
def test_values_and_gradients_are_pytorchs(layer, shape, fuse, dtype, device):
    rng, size = np.random.default_rng(0), (67, *shape)
    x = rng.integers(layer.vocabulary, size=size) if layer.vocabulary else rng.normal(size=size)
    compare(layer, x, backend_for(device, fuse), dtype)


@pytest.mark.parametrize("where", ["interpreter", "cpu", "gpu"])
def test_a_token_that_numbers_no_row_reads_nan_and_writes_nothing(where, request):
    backend = (
        request.getfixturevalue("gpu") if where == "gpu" else backend_for("cpu", where == "cpu")
    )
    tokens = np.array([[2, -1, 3, 0.5, 1e30, np.nan, -np.inf, 0]])
    lookup = with_gradients(lambda x, table: table[x])
    results = evaluate(backend, lookup, [tokens], [np.array([4.0, 5, 6])], "float32")
    np.testing.assert_array_equal(results["y"], [[6, *[np.nan] * 6, 4]])
    np.testing.assert_allclose(results["d1"], [np.cos(4), 0, np.cos(6)], rtol=1e-6)
