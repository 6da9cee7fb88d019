"""The examples of graphs, run as they are, but on the sample of MNIST that ships."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import deepity as dp


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Runs one, and gives its variables."""
    plt.switch_backend("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dp.datasets, "mnist", dp.datasets.mnist_sample)
    yield lambda name: runpy.run_path(Path(__file__).parents[1] / "examples" / f"{name}.py")
    plt.close("all")


def accuracy(net, variables):
    return np.mean(net.predict(variables["X_test"], 50).argmax(1) == variables["y_test"])


def test_chain_against_tree(example, capsys):
    example("chain_against_tree")
    assert [int(x.split()[-1]) for x in capsys.readouterr().out.splitlines()] == [1, 9, 10, 9]


def test_the_label_does_not_leak_through_feedback(example):
    variables = example("label_feedback")
    assert accuracy(variables["pcn"], variables) > 0.85


def test_completion_beats_the_mean_image(example, monkeypatch):
    train, (X_test, y_test) = dp.datasets.mnist_sample()
    monkeypatch.setattr(dp.datasets, "mnist_sample", lambda: (train, (X_test[:200], y_test[:200])))
    variables = example("completion")
    guesses = variables["filled"], variables["X"].mean(0)
    ours, mean_image = (np.mean((x - variables["X_test"])[:, 392:] ** 2) for x in guesses)
    assert ours < 0.85 * mean_image


def test_associative_memory(example, capsys):
    example("associative_memory")
    assert capsys.readouterr().out.count("20 of 20 recalled") == 2


def test_one_network_classifies_and_generates(example):
    variables = example("bidirectional")
    assert accuracy(variables["net"], variables) > 0.88
    likeness = np.corrcoef(variables["digits"], variables["means"])[:10, 10:]
    assert list(likeness.argmax(1)) == list(range(10))


def test_temporal_pc_forecasts_better_than_the_sensors_see(example):
    variables = example("temporal_pc")
    ours, *others = (
        np.mean((x - variables["clean"][10:]) ** 2) for x in variables["guesses"].values()
    )
    assert ours < min(others) / 2


def test_a_choice_is_held_in_one_of_two_attractors(example):
    variables = example("decision")
    assert variables["accuracy"] > 0.9
    assert variables["points"].is_stable.sum() >= 2


def test_late_feedback_matters_most(example):
    variables = example("timed_lesions")
    assert variables["lesioned"][-1] < 0.3 < 0.8 < variables["lesioned"][0]


@pytest.mark.parametrize("name", ["backward_masking", "saliency", "prednet"])
def test_a_longer_example_runs_on_a_few_digits(name, example, monkeypatch):
    few = [(X[:8], y[:8]) for X, y in dp.datasets.mnist_sample()]
    monkeypatch.setattr(dp.datasets, "mnist", lambda: few)
    example(name)
    assert Path(f"{name}.png").exists()
