"""The committed files are a promise. If a test here fails, mend the library, not the file."""

import pytest

from deepity.checkpoints.values import NETWORKS, PARTS
from tests.checkpoints.make_version_1 import CASES, VERSION_1


@pytest.mark.parametrize("name", CASES)
def test_it_opens_whole_and_predicts_as_it_did(name, device):
    VERSION_1.assert_opens_whole_and_predicts(name, device)


@pytest.mark.parametrize("name", CASES)
def test_its_run_goes_on_as_it_did(name, tmp_path):
    VERSION_1.assert_trains_on(name, tmp_path)


def test_the_files_hold_every_network_and_part_of_their_release():
    # These names are the format, so none may ever go.
    assert [len(VERSION_1.held(names)) for names in (NETWORKS, PARTS)] == [11, 25]
