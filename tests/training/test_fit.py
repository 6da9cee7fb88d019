import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import deepity as dp
from tests.support.compare import assert_close, assert_identical
from tests.support.sources import Numbered
from tests.support.variants import VARIANTS, untimed

X, Y = np.random.default_rng(0).normal(size=(2, 10, 3))
ROWS = TensorDataset(torch.tensor(X), torch.tensor(Y))


def network(**settings):
    return dp.PCN(dp.Linear(3, 5), dp.TanH(), dp.Linear(5, 3), batch_size=4, **settings).configure(
        seed=0
    )


def test_fit_is_train_steps_with_a_short_last_batch_and_a_decaying_rate(device):
    fitted, stepped = network(device=device), network(device=device)
    history = fitted.fit(X, Y, 2, 5, initial_lr=0.02, decay_rate=0.5, shuffle=False, progress=False)
    energies = []
    for rate in (0.02, 0.01):
        stepped.set_learning_rate(rate)
        parts = [stepped.train_step(X[i : i + 4], Y[i : i + 4], 5) for i in (0, 4, 8)]
        energies.append(np.average(parts, weights=[4, 4, 2]))
    assert_close(fitted.state_dict(), stepped.state_dict(), 0)
    assert_close(history["energy"], energies)
    assert fitted.learning_rate == 1e-3


def test_the_sample_is_learnt_with_a_progress_bar(device, capsys):
    (images, labels), test = dp.datasets.mnist_sample()
    net = dp.PCN(dp.Linear(784, 128), dp.ReLU(), dp.Linear(128, 10), device=device)
    history = net.configure(seed=0).fit(images, labels, epochs=4, validation=test)
    assert history["val_accuracy"][-1] == (net.predict(test[0]).argmax(1) == test[1]).mean() > 0.9
    assert "val_accuracy" in capsys.readouterr().err


def test_a_callback_stops_training():
    history = network().fit(
        X, Y, 9, callbacks=[lambda net, history: len(history["energy"]) == 2], progress=False
    )
    assert len(history["energy"]) == 2


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (dp.CosineDecay(), [1, (2 + 2**0.5) / 4, 0.5, 0]),
        (dp.CosineDecay(warmup=0.5, final=0.1), [0, 0.5, 1, 0.1]),
        (dp.LinearDecay(), [1, 0.75, 0.5, 0]),
        (dp.StepDecay(2, 0.1), [1, 1, 0.1, 0.1]),
    ],
)
def test_learning_rate_schedules(schedule, factors):
    assert [schedule(done) for done in (0, 0.25, 0.5, 1)] == pytest.approx(factors)


def batches(size=4):
    return [(X[i : i + size], Y[i : i + size]) for i in range(0, len(X), size)]


class Unsized(IterableDataset):
    """A DataLoader of this has __len__, which raises."""

    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.mark.parametrize(
    "iterable",
    [
        batches,
        lambda: [[x, y] for x, y in batches()],
        lambda: [(x.tolist(), y.tolist()) for x, y in batches()],
        lambda: [({"input": x}, {"output": y}) for x, y in batches()],
        lambda: DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 4),
        lambda: DataLoader(Unsized(), 4),
        Unsized,
    ],
)
def test_an_iterable_of_batches_gives_what_the_arrays_give(iterable, device):
    streamed, whole = network(device=device), network(device=device)
    history = streamed.fit(iterable(), epochs=2, validation=iterable(), progress=False)
    expected = whole.fit(X, Y, 2, shuffle=False, validation=(X, Y), progress=False)
    assert_identical(streamed.state_dict(), whole.state_dict())
    assert_close(untimed(history), untimed(expected), 1e-6)
    assert expected["val_mse"][-1] == pytest.approx(np.mean((whole.predict(X) - Y) ** 2), 1e-5)


@pytest.mark.parametrize(
    "unlabelled",
    [
        lambda: (x for x, _ in batches()),
        lambda: [x for x, _ in batches()],
        lambda: DataLoader(TensorDataset(torch.tensor(X)), 4),
        lambda: list(X),
        X.tolist,
    ],
)
def test_batches_and_samples_with_no_targets(unlabelled):
    streamed, whole = (dp.PCN([3, 2], batch_size=4).configure(seed=0) for _ in range(2))
    streamed.fit(unlabelled(), shuffle=False, progress=False)
    whole.fit(X, shuffle=False, progress=False)
    assert_identical(streamed.state_dict(), whole.state_dict())


def test_a_source_is_shuffled_like_arrays_and_closed_on_an_error(device):
    make, data = VARIANTS["PCN"]
    streamed, whole, source = make(device=device), make(device=device), Numbered(noise=0)
    streamed.fit(source, epochs=2, progress=False)
    whole.fit(**data, epochs=2, progress=False)
    assert_identical(streamed.state_dict(), whole.state_dict())
    first, second = source.read[:13], source.read[13:]
    assert sorted(first) == sorted(second) == list(range(13))
    assert first != second
    with pytest.raises(ValueError, match="steps") as _kept_with_its_frames:
        streamed.fit(source, steps=-1, progress=False)
    assert not source.is_open


@pytest.mark.parametrize("kind", [dp.PCN, dp.FeedbackChain])
@pytest.mark.parametrize("data", [(X, Y), (ROWS,)], ids=["arrays", "Dataset"])
def test_weights_follow_their_samples_and_count_as_repeats(data, kind):
    def trained(*data, **options):
        net = kind(dp.Linear(3, 3), fuse=False).configure(seed=0, optimizer="sgd")
        net.fit(*data, epochs=2, initial_lr=0.1, batch_size=10, progress=False, **options)
        return net.state_dict()

    weights = np.array([0, 3, 1, 0, 2, 1, 1, 0, 0, 2])
    repeated = trained(X.repeat(weights, 0), Y.repeat(weights, 0))
    assert_close(trained(*data, sample_weight=weights), repeated, 1e-6)


def test_queued_steps_that_were_refused_are_made_again():
    def stiff():
        net = dp.PCN(dp.Linear(1, 1, bias=False), dp.Linear(1, 1, bias=False), batch_size=1)
        net.load_state_dict({"0.weight": [[2]], "1.weight": [[10]]})
        return net

    queued, waiting = stiff(), stiff()
    queued._executor.workspace.queue_depth = 4
    histories = [net.fit([1] * 6, [1] * 6, steps=200, progress=False) for net in (queued, waiting)]
    assert queued.inference_rate < 2 / 101
    assert_close(queued.state_dict(), waiting.state_dict(), 1e-6)
    assert_close(*map(untimed, histories), 1e-4)


def test_frozen_edges_neither_learn_nor_decay(device):
    net = network(device=device).configure(seed=0, lmbda=0.1)

    def changed():
        before = net.state_dict()
        net.fit(X, Y, progress=False)
        return [key for key, x in net.state_dict().items() if (x != before[key]).any()]

    assert len(changed()) == 4
    net.freeze("input->h1")
    assert changed() == ["2.weight", "2.bias"]
    net.freeze()
    assert changed() == []
    net.unfreeze("input->h1")
    assert (changed(), net.frozen) == (["0.weight", "0.bias"], ("h1->output",))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": iter(batches()), "epochs": 2}, "X is an iterator, which one epoch would use up"),
        ({"X": X, "Y": Y, "epochs": 2, "validation": iter(batches())}, "validation is an iterator"),
        ({"X": iter(batches()), "lr_schedule": "cosine"}, r"needs an X with a len\(\)"),
        ({"X": iter(batches()), "Y": Y}, "leave out Y"),
        ({"X": batches(), "batch_size": 2}, "batch_size= does not apply"),
        ({"X": iter([])}, "gave no batches"),
        ({"X": iter([(X, Y, Y)])}, "has 3 parts"),
        ({"X": [(X, Y * np.nan)]}, "In batch 0: Y has a NaN.* row 0"),
        ({"X": X, "Y": Y, "validation": (X, Y[1:])}, "validation X has 10, validation Y has 9"),
        ({"X": X, "Y": Y, "validation": X}, r"validation must be \(X, Y\)"),
        ({"X": batches(), "validation": X}, "since training has targets"),
        ({"X": X, "validation": X, "metrics": [np.dot]}, "metrics= compares outputs with targets"),
        ({"X": X, "Y": Y, "metrics": [np.dot]}, "metrics needs validation="),
        ({"X": X, "Y": Y, "metrics": ["accuracy"]}, "metrics must be a dict"),
        ({"X": X, "Y": Y, "metrics": [lambda a, b: 0, lambda a, b: 1]}, "different names"),
        ({"X": X, "Y": Y, "sample_weight": np.zeros(10)}, "sample_weight is 0 in every row"),
        ({"X": ROWS, "sample_weight": np.zeros(10)}, "sample_weight is 0 in every row"),
        ({"X": X, "Y": Y, "validation": (X, Y * np.nan)}, "validation Y has a NaN.* Leave such"),
        ({"X": X, "Y": Y, "batch_callbacks": print}, "batch_callbacks must be a list"),
        ({"X": DataLoader(ROWS, shuffle=True), "shuffle": False}, "cannot stop a DataLoader"),
        (
            {"X": batches(), "sample_weight": np.ones(10)},
            "sample_weight needs samples with numbers",
        ),
        ({"X": ROWS, "sample_weight": np.ones(9)}, "a number for each of the 10 rows"),
        ({"X": X, "Y": Y, "sample_weight": 3 - np.arange(10)}, "is -1 in row 4"),
        ({"X": ROWS, "Y": Y}, "leave out Y"),
        ({"X": X, "Y": Y, "callbacks": print}, "callbacks must be a list"),
        ({"X": X, "Y": Y, "checkpoint_every": 5}, "needs checkpoint="),
        ({"X": X, "Y": Y, "lr_schedule": lambda done: -1}, "gave -1"),
        ({"X": X, "Y": Y, "shuffle": "no"}, "value for shuffle"),
    ],
)
def test_mistakes_are_named_before_any_training(arguments, message):
    net = network()
    with pytest.raises((TypeError, ValueError), match=message):
        net.fit(**arguments)
    assert_identical(net.state_dict(), network().state_dict())


@pytest.mark.parametrize("name", ["step_options", "prepare"])
def test_fit_has_no_internal_parameters(name):
    with pytest.raises(TypeError, match=name):
        network().fit(X, Y, **{name: None})


@pytest.mark.parametrize(
    ("answer", "epochs"),
    [(True, 1), (np.True_, 1), (torch.tensor(True), 1), (np.False_, 3), (12, 3), (X, 3), ("a", 3)],
)
def test_only_true_from_a_callback_stops_training(answer, epochs):
    history = network(fuse=False).fit(X, Y, 3, callbacks=[lambda *_: answer], progress=False)
    assert len(history["energy"]) == epochs


def test_a_pair_is_not_taken_for_two_unlabelled_batches():
    with pytest.raises(TypeError, match=r"fit\(\*pair\)"):
        dp.PCN([3, 3]).fit((X, Y))
