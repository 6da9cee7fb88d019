"""The committed files are a promise. If a test here fails, mend the library, not the file."""

import shutil

import numpy as np
import pytest

import deepity as dp
from deepity.checkpoints.files import read
from deepity.checkpoints.values import NETWORKS, PARTS
from tests.checkpoints.make_version_1 import CASES, CUSTOM, FOLDER, configured, trained
from tests.support.compare import assert_close, assert_identical


def recorded(name):
    """X, Y, the outputs for X, and the weights after one more epoch."""
    with np.load(FOLDER / f"{name}.npz") as file:
        arrays = dict(file)
    return arrays.pop("X"), arrays.pop("Y"), arrays.pop("outputs"), arrays


@pytest.mark.parametrize("name", CASES)
def test_it_opens_whole_and_predicts_as_it_did(name, device):
    path, (X, _, outputs, _) = FOLDER / f"{name}.safetensors", recorded(name)
    net, (description, arrays) = dp.load(path, device, CUSTOM), read(path)
    assert type(net) is getattr(dp, name)
    assert net.options == configured(name).options
    assert_identical(
        net._snapshot().progress.variables, {x: arrays[x] for x in description["variables"]}
    )
    assert_close(net.predict(X, 20), outputs, 3e-2 if net.dtype == "mixed" else 1e-4)


@pytest.mark.parametrize("name", CASES)
def test_its_run_goes_on_as_it_did(name, tmp_path):
    X, Y, _, later = recorded(name)
    net = trained(configured(name), X, Y, 2, shutil.copy(FOLDER / f"{name}.safetensors", tmp_path))
    assert_close(net.state_dict(), later, 1e-2 if net.dtype == "mixed" else 1e-4)


def test_the_files_hold_every_network_and_part_of_their_release():
    text = "".join(repr(read(path)[0]) for path in FOLDER.glob("*.safetensors"))
    # These names are the format, so none may ever go.
    counts = [sum(repr(name) in text for name in names) for names in (NETWORKS, PARTS)]
    assert counts == [11, 25]
