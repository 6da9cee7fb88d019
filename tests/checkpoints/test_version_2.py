"""The committed files are a promise. If a test here fails, mend the library, not the file."""

import pytest

from deepity.checkpoints.files import read
from deepity.checkpoints.values import PARTS
from tests.checkpoints.make_version_1 import VERSION_1
from tests.checkpoints.make_version_2 import CASES, VERSION_2


@pytest.mark.parametrize("name", CASES)
def test_it_opens_whole_and_predicts_as_it_did(name, device):
    VERSION_2.assert_opens_whole_and_predicts(name, device)


@pytest.mark.parametrize("name", CASES)
def test_its_run_goes_on_as_it_did(name, tmp_path):
    VERSION_2.assert_trains_on(name, tmp_path)


def test_the_files_hold_every_part_that_their_release_added():
    # These names are the format, so none may ever go.
    assert len(VERSION_2.held(PARTS) - VERSION_1.held(PARTS)) == 35


@pytest.mark.parametrize(
    ("name", "variable"),
    [("images", "1.running_var"), ("deep", "optimizer/scale/0.weight"), ("own", "rule/mean")],
)
def test_the_files_hold_each_new_kind_of_array(name, variable):
    assert (read(VERSION_2.path(name))[1][variable] % 1).any()  # so it has left its start
