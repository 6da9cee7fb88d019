"""Calls that bring fewer tokens than input_shape, and writing with a language model.

The reference is a network declared that short, which test_tokens holds to PyTorch's values.
"""

import numpy as np
import pytest

import deepity as dp
from deepity.runtime import executor
from tests.support.compare import assert_close
from tests.support.torch_reference import Reference

RNG = np.random.default_rng(0)
TOKENS, FEATURES = RNG.integers(7, size=(5, 9)), RNG.normal(size=(5, 3, 6))
X, Y, POSITIONS = TOKENS[:, :3], TOKENS[:, 1:4], "1.weight"


def language_model(length=8, fuse=False, device="cpu", **options):
    layers = dp.models.transformer(7, 6, 2, 1)
    net = dp.PCN(layers, input_shape=length, dtype="float64", fuse=fuse, device=device)
    return net.configure(**{"seed": 0, "use_cross_entropy": True} | options)


def classifier(length=8, kind=dp.PCN):
    tokens = dp.Linear(6, 4), dp.PositionEmbedding(), dp.Attention(2, rotary=True)
    layers = dp.Merger("h"), *tokens, dp.Linear(4, 6), dp.Splitter("h"), dp.TokenMean()
    net = kind(*layers, dp.Linear(6, 7), input_shape=(length, 6), dtype="float64", fuse=False)
    return net.configure(seed=0)


def pair(make, key=POSITIONS, **options):
    long, short = make(8, **options), make(3, **options)
    weights = long.state_dict()
    short.load_state_dict(weights | {key: weights[key][:3]})
    return long, short


def assert_first_rows(found, expected, key=POSITIONS):
    assert not found[key][3:].any()
    assert_close(found | {key: found[key][:3]}, expected, 1e-9)


def test_settling_and_learning_are_autograds_on_the_shorter_sequence(device):
    options = {"inference_rate": 0.05, "use_cross_entropy": False}
    long, short = pair(language_model, fuse=True, device=device, **options)
    reference = Reference(short)
    states = reference.settle({"input": X, "output": np.eye(7)[Y]}, 4, 0.05, short.schedule)
    assert_close(long.settle({"input": X, "output": Y}, 4).states, states)
    assert_first_rows(long.gradients(X, Y, 4), reference.gradients(states))


@pytest.mark.parametrize("kind", [dp.PCN, dp.FeedbackTree])
def test_nothing_attends_to_or_averages_the_missing_tokens(kind):
    long, short = pair(classifier, "2.weight", kind=kind)
    pushed = {"interventions": dp.Add("h", FEATURES)}
    assert_close(long.predict(FEATURES, 4, **pushed), short.predict(FEATURES, 4, **pushed))
    found, expected = (net.gradients(FEATURES, Y[:, 0], 4) for net in (long, short))
    assert_first_rows(found, expected, "2.weight")
    assert_close(long.input_gradients(FEATURES, 3), short.input_gradients(FEATURES, 3))
    with long.lesion("h", units=1), short.lesion("h", units=1):
        assert_close(long.predict(FEATURES, 4), short.predict(FEATURES, 4))


def test_one_sequence_needs_no_batch_axis_even_with_one_token():
    net = language_model()
    whole = net.predict(TOKENS[0, :8])
    assert_close(net.predict(TOKENS[0, :1].tolist()), whole[:1])
    assert_close(net.predict(TOKENS[0, :4]), whole[:4])
    assert net.predict(TOKENS[:2, :4]).shape == (2, 4, 7)


def test_fit_takes_batches_of_several_lengths():
    long, short = pair(language_model, rule="backprop")
    batches, given = [(X, np.eye(7)[Y]), (X[:, :2], Y[:, :2])], {"validation": (X, Y)}
    found, expected = (net.fit(batches, **given, progress=False) for net in (long, short))
    assert_close(found["val_perplexity"], expected["val_perplexity"], 1e-7)
    assert_close(long.predict(X), short.predict(X), 1e-7)


def test_the_lengths_used_longest_ago_make_room(monkeypatch):
    monkeypatch.setattr(executor, "SHORT_ELEMENTS", 0)
    net = language_model()
    for length in (1, 2, 1, 3):
        net.predict(TOKENS[:, :length])
    assert [lengths[0][1] for _, lengths in net._executor._short] == [1, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: language_model().predict(TOKENS), "9 are tokens, the network takes at most 8"),
        (lambda: language_model().train_step(X, TOKENS[:, :8]), r"must have shape \(rows, 3\)"),
        (lambda: language_model(precision_rate=0.1).train_step(X, Y), "by precision_rate"),
        (lambda: language_model().predict(iter([X, X[:, :2]])), "different numbers of tokens"),
        (
            lambda: dp.PCN(dp.Flatten(), dp.Linear(48, 2), input_shape=(8, 6)).predict(FEATURES),
            r"shape \(rows, 8, 6\), but has 3 in place of 8.* Layer 1, Linear",
        ),
        (lambda: dp.models.sample_text(language_model(), "to"), "Set net.classes"),
        (lambda: dp.models.sample_text(language_model(), []), "prompt is empty"),
        (lambda: dp.models.sample_text(classifier(), [1]), "use_cross_entropy=True"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("causal", [True, False])
def test_text_follows_the_predictions_and_a_causal_model_compiles_one_length(causal):
    layers = dp.Embedding(7, 6), dp.Attention(2, causal), dp.Linear(6, 7)
    net = dp.PCN(layers, input_shape=5, fuse=False).configure(seed=1, use_cross_entropy=True)
    tokens = dp.models.sample_text(net, [3], 7, temperature=0)
    assert bool(net._executor._short) != causal
    for end in range(1, 8):
        assert tokens[end] == net.predict(tokens[:end][-5:])[-1].argmax()
    net.classes = [*"abcdefg"]
    assert dp.models.sample_text(net, "d", 7, 0) == "".join("abcdefg"[x] for x in tokens)


def test_the_temperature_divides_the_logits_and_a_seed_repeats():
    layers = dp.Embedding(2, 2), dp.TokenMean()
    net = dp.PCN(layers, input_shape=1, fuse=False).configure(use_cross_entropy=True)
    net.load_state_dict({"0.weight": np.log([[1, 2], [1, 2]])})
    tokens = dp.models.sample_text(net, [0], 600, temperature=0.5, seed=0)
    assert abs(tokens.mean() - 4 / 5) < 0.05
    assert_close(dp.models.sample_text(net, [0], 20, 0.5, seed=0), tokens[:21], 0)
