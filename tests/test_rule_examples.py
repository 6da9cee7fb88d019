"""The examples of the rules reach their figures, and the experiments run."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import deepity as dp

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script, and gives its variables and the percentages, or else decimals, printed."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        variables = runpy.run_path(ROOT / script, run_name="__main__")
        printed = capsys.readouterr().out
        pattern = r"([\d.]+)%" if "%" in printed else r"-?\d+\.\d*"
        return variables, [float(x) for x in re.findall(pattern, printed)]

    plt.switch_backend("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "research")
    yield run
    plt.close("all")


def test_xor(run):
    assert run("examples/xor.py")[1] == [-1, 1, 1, -1]


def test_the_noisy_sine(run):
    assert max(run("examples/sine.py")[1]) < 0.01


def test_a_discriminative_network_on_5000_images(run):
    assert min(run("examples/against_backprop.py")[1]) >= 94


def test_a_generative_network_on_5000_images(run):
    variables, accuracies = run("examples/generative.py")
    assert min(accuracies) >= 80
    means = np.stack([variables["X"][variables["y"] == digit].mean(0) for digit in range(10)])
    distances = np.linalg.norm(variables["net"].generate(range(10))[:, None] - means, axis=2)
    assert distances.argmin(1).tolist() == list(range(10))


def test_codes_redraw_digits(run, monkeypatch):
    (X, y), (X_test, y_test) = dp.datasets.mnist_sample()
    few = (X[:1600], y[:1600]), (X_test[:200], y_test[:200])
    monkeypatch.setattr(dp.datasets, "mnist_sample", lambda: few)
    from_code, mean_image = run("examples/codes.py")[1]
    assert from_code < 0.7 * mean_image


def test_sparse_codes_explain_most_of_a_patch(run):
    active, explained = run("examples/sparse_coding.py", "--epochs", "1")[1]
    assert active < 20
    assert explained > 60


def test_a_hopfield_network_learns(run):
    assert run("examples/hopfield.py", "--sample", "--epochs", "2")[1][-1] > 80


def test_a_rule_from_scratch_learns(run):
    assert min(run("examples/own_rule.py")[1]) > 90


def test_every_variant_learns(run):
    variables, accuracies = run("research/variants.py", "--sample", "--epochs", "1")
    assert len(accuracies) == len(variables["RULES"])
    assert min(accuracies) > 30


def test_the_augmented_lagrangians_recipe_runs(run, monkeypatch):
    monkeypatch.setattr(dp.datasets, "fashion_mnist", dp.datasets.mnist_sample)
    accuracies = run("research/lagrangian.py", "--depth", "3", "--seeds", "0")[1]
    assert len(accuracies) == 3
    assert min(accuracies) > 20


def test_the_other_experiments(run):
    assert run("research/recipes.py", "dkp", "--sample", "--validate", "--epochs", "2")[1][0] > 80
    rules = "--rules", "backprop", "plain PC"
    assert min(run("research/depth.py", "--sample", "--depths", "3", *rules)[1]) > 50
    assert Path("depth.png").exists()
