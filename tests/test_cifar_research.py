import numpy as np
import pytest

import deepity as dp
from tests.test_image_research import run  # noqa: F401


@pytest.mark.parametrize("rule", ["pc", "backprop"])
def test_it_trains_by_either_rule_and_resumes_without_the_test_set(
    rule,
    run,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    images = np.random.default_rng(0).random((10, 3, 8, 8)), np.arange(10)
    monkeypatch.setattr(dp.datasets, "cifar10", lambda root: (images, None))
    arguments = ["cifar.py", "--width=2", "--epochs=2", "--rule", rule]
    first = run(*arguments)
    assert (first.count("%"), run(*arguments)) == (2, first)
    (checkpoint,) = (tmp_path / "runs").iterdir()
    assert dp.load(checkpoint).options.rule == rule
