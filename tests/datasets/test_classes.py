"""Later data is matched by name to the classes that a network has learned."""

import copy
import shutil

import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import deepity as dp
from deepity.datasets import ImageFolder
from tests.support.compare import assert_identical
from tests.support.images import SHADES, write_image, write_imagenet


def network():
    net = dp.PCN(dp.Flatten(), dp.Linear(12, 3), input_shape=(3, 2, 2), fuse=False)
    return net.configure(seed=0, learning_rate=0.05)


@pytest.fixture
def folders(tmp_path):
    """The second lacks the first class, and so numbers the other two from 0."""
    write_imagenet(tmp_path, tiny=False)
    return ImageFolder(tmp_path / "train", 2), ImageFolder(tmp_path / "val", 2)


@pytest.fixture
def trained(folders):
    net = network()
    net.fit(folders[0], epochs=10, progress=False)
    return net


def test_validation_that_lacks_a_class_is_scored_by_name(folders):
    history = network().fit(folders[0], epochs=10, validation=folders[1], progress=False)
    assert history["val_accuracy"][-1] == 1


def test_the_names_are_kept_for_later_training(trained, folders, tmp_path):
    trained.save(tmp_path / "net")
    loaded, (images, labels) = dp.load(tmp_path / "net"), folders[1].read(range(4))
    assert loaded.classes == copy.deepcopy(trained).classes == tuple(SHADES)
    loaded.fit(folders[1], progress=False)
    trained.fit(images, labels + 1, progress=False)
    assert_identical(loaded.state_dict(), trained.state_dict())
    assert trained.classes == tuple(SHADES)
    assert trained.reinitialize().classes is None


def test_a_dataset_with_classes_as_torchvision_has_is_matched_too(trained, folders):
    loader = DataLoader(Subset(rows_of(folders[1]), [0, 3]))
    assert trained.fit(folders[0], validation=loader, progress=False)["val_accuracy"] == [1]


def rows_of(folder, is_named=True):
    rows = TensorDataset(*map(torch.tensor, folder.read(range(len(folder)))))
    if is_named:
        rows.classes = folder.classes
    return rows


def test_joined_data_sets_keep_their_names_however_they_nest(trained, folders):
    rows, twin = rows_of(folders[1]), copy.deepcopy(trained)
    joined = Subset(ConcatDataset([Subset(rows, [0, 1]), ConcatDataset([rows])]), [0, 1, 4, 5])
    assert trained.fit(joined, validation=DataLoader(joined), progress=False)["val_accuracy"] == [1]
    twin.fit(folders[1], progress=False)
    assert_identical(trained.state_dict(), twin.state_dict())


def test_joined_data_sets_that_may_be_numbered_differently_are_refused(trained, folders):
    whole, part = map(rows_of, folders)
    for other in (whole, rows_of(folders[0], is_named=False)):
        joined = ConcatDataset([other, part])
        for data in ({"X": joined}, {"X": whole, "validation": DataLoader(joined)}):
            with pytest.raises(
                ValueError, match=r"number their classes differently.* 'n02', 'n03'"
            ):
                trained.fit(**data)
        assert len(trained.predict(joined)) == len(joined)
    trained.fit(ConcatDataset([whole, other]), progress=False)
    joined.classes = whole.classes
    trained.fit(joined, progress=False)


def test_classes_that_it_has_not_learned_are_refused_briefly(trained, folders, tmp_path):
    for number in range(30):
        write_image(tmp_path / "new" / f"c{number:02}" / "x.png", Image.new("L", (2, 2)))
    new = ImageFolder(tmp_path / "new", 2)
    for data in ({"X": new}, {"X": folders[0], "validation": new}):
        with pytest.raises(ValueError, match=r"not learned: 'c00', .* 'c09' and 20 more\. It has"):
            trained.fit(**data)
    assert trained.predict(new).shape == (30, 3)
    trained.classes = None
    trained.fit(folders[1], progress=False)
    assert trained.classes == ("n02", "n03")


def test_too_few_classes_are_refused_where_the_network_has_no_names(folders):
    net, arrays = network(), folders[0].read(range(12))
    with pytest.raises(ValueError, match="validation has 2 classes and the network 3 outputs"):
        net.fit(*arrays, validation=folders[1])
    net.classes = list(SHADES)
    assert net.fit(*arrays, 10, validation=folders[1], progress=False)["val_accuracy"][-1] == 1
    with pytest.raises(ValueError, match="'a' more than once"):
        net.classes = ["a", "b", "a"]


def test_a_checkpoint_knows_its_folder_wherever_that_is_moved(folders, tmp_path):
    def fit(folder):
        return network().fit(ImageFolder(folder, 2), checkpoint=tmp_path / "run", progress=False)

    first, moved = fit(tmp_path / "train"), shutil.copytree(tmp_path / "train", tmp_path / "moved")
    assert fit(moved) == first
    shutil.copy(moved / "n01" / "n01_0.JPEG", moved / "n02" / "n02_0.JPEG")
    with pytest.raises(dp.CheckpointError, match="data is not the same"):
        fit(moved)


def test_a_long_list_of_choices_is_cut_short():
    with pytest.raises(ValueError, match=r"Choose from 0, 1, .*, 9 and 990 more\.$"):
        dp.errors.one_of("class", "cat", range(1000))
