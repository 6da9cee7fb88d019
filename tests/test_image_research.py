import importlib
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import deepity as dp
from tests.support.images import write_imagenet

RESEARCH = Path(__file__).parents[1] / "research"


@pytest.fixture
def run(monkeypatch, tmp_path, capsys, device):
    """Run a script in an empty folder, and give what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(RESEARCH)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments, "--device", device])
        runpy.run_path(str(RESEARCH / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_imagenet_learns_and_resumes(run, tmp_path):
    write_imagenet(tmp_path / "data", tiny=False)
    arguments = ["imagenet.py", "data", "--size=16", "-T5", "--batch-size=4", "--epochs=6"]
    first = run(*arguments)
    assert first.endswith("100.00%\n")
    (checkpoint,) = (tmp_path / "runs").iterdir()
    saved = checkpoint.stat().st_mtime_ns, checkpoint.read_bytes()
    assert run(*arguments) == first
    assert (checkpoint.stat().st_mtime_ns, checkpoint.read_bytes()) == saved


@pytest.mark.parametrize("rule", ["pc", "backprop"])
def test_vgg7_trains_by_either_rule(rule, run, tmp_path):
    write_imagenet(tmp_path / "data", tiny=True)
    run("imagenet_pc_vgg7_ce.py", "data", "--size", "37", "--epochs", "1", "--rule", rule)
    (checkpoint,) = (tmp_path / "runs").glob("*.safetensors")
    net = dp.load(checkpoint)
    assert (net.options.rule, net.options.use_cross_entropy) == (rule, True)
    assert net.graph.nodes["output"].shape == (3,)


def test_occlusion_prints_a_row_for_each_network_and_schedule(run, monkeypatch):
    train, (X, y) = dp.datasets.mnist_sample()
    monkeypatch.setattr(dp.datasets, "mnist", lambda: (train, (X[:8], y[:8])))
    rows = run("occlusion.py", "--images", "8", "--epochs", "1").splitlines()[3:]
    assert [row.split(" | ")[:3] for row in rows] == [
        [f"| {name}", schedule, steps]
        for name in ("B", "BLT")
        for schedule, steps in (("chain", "4"), ("tree", "6"))
    ]


def test_clutter_covers_no_more_than_its_fragments(run):
    cluttered = importlib.import_module("occlusion").cluttered
    X = dp.datasets.mnist_sample()[0][0][:50]
    clean, covered = (cluttered(X, count, np.random.default_rng(0)) for count in (0, 2))
    np.testing.assert_allclose(clean.sum(axis=(1, 2, 3)), X.sum(axis=1) / 4, rtol=1e-5)
    changed = (clean != covered).sum(axis=(1, 2, 3))
    assert changed.mean() > 8
    assert changed.max() <= 32
