import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

import deepity as dp
from deepity.checkpoints.files import read, write
from tests.support.compare import assert_identical
from tests.support.processes import assert_succeeds
from tests.support.sources import Numbered
from tests.support.variants import CLASSES, DENSE, VARIANTS, X, everything, untimed

network = VARIANTS["noisy"][0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "net.safetensors"


def fitted(net, path=None, **options):
    options = {"X": X, "Y": CLASSES, "epochs": 3, "decay_rate": 0.9, "progress": False} | options
    history = net.fit(**options, checkpoint=path)
    return everything(net) | untimed(history)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_every_preset_and_rule_survives_being_killed_at_random_moments(tmp_path):
    assert assert_succeeds("tests.training.killed_runs", tmp_path).splitlines() == list(VARIANTS)


def ctrl_c_at(done, times=1):
    """A flat schedule, which presses Ctrl-C once that much of training is done."""
    pressed = []

    def schedule(fraction):
        if abs(fraction - done) < 1e-9 and not pressed:
            pressed.append(True)
            for _ in range(times):
                signal.raise_signal(signal.SIGINT)
        return 1.0

    return schedule


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("goes_on_with", ["the same network", "a new one", "the loaded one"])
def test_ctrl_c_leaves_a_usable_network_and_an_exact_checkpoint(goes_on_with, times, path, device):
    net = network(device=device)
    with pytest.raises(KeyboardInterrupt):
        fitted(net, path, lr_schedule=ctrl_c_at(5.5 / 12, times))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if times == 1:
        assert_identical(everything(dp.load(path)), everything(net))
    assert np.isfinite(net.predict(X)).all()
    others = {"a new one": network(device=device), "the loaded one": dp.load(path, device)}
    assert_identical(fitted(others.get(goes_on_with, net), path), fitted(network(device=device)))


def test_a_finished_run_is_restored_and_can_be_lengthened(path, device):
    first = fitted(network(device=device), path, epochs=2)
    assert_identical(fitted(network(device=device), path, epochs=2), first)
    assert_identical(fitted(network(device=device), path), fitted(network(device=device)))


def test_a_network_with_no_seed_resumes(path):
    first = fitted(dp.PCN(*DENSE), path)
    assert_identical(fitted(dp.PCN(*DENSE), path), first)


@pytest.mark.parametrize("fails_at", [1, 2])
def test_what_callbacks_change_is_resumed(fails_at, path):
    def adjust(net, history):
        net.set_learning_rate(net.learning_rate / 2)
        net.set_use_momentum(len(history["energy"]) == 1)
        net.freeze("input->h1")

    def fail(net, history):
        if len(history["energy"]) == fails_at:
            raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        fitted(network(), path, callbacks=[adjust, fail])
    resumed = fitted(network(), path, callbacks=[adjust])
    assert_identical(resumed, fitted(network(), callbacks=[adjust]))
    assert resumed["learning_rate"] == pytest.approx([0.01, 0.0045, 0.002025])


def test_a_run_that_a_callback_stopped_stays_stopped_while_it_says_so(path):
    stop = [lambda net, history: len(history["energy"]) == 2]
    stopped = fitted(network(), path, callbacks=stop)
    assert_identical(fitted(network(), path, callbacks=stop), stopped)
    assert_identical(fitted(network(), path), fitted(network()))


def test_a_network_with_its_own_parts_resumes_unaided(path):
    def own():
        layers = dp.Linear(4, 5), dp.Function(lambda x: x * x), dp.Linear(5, 3)
        return dp.PCN(*layers).configure(seed=0)

    fitted(own(), path, epochs=1)
    assert_identical(fitted(own(), path), fitted(own()))


def test_a_list_of_batches_resumes_in_mid_epoch(path):
    batches = {"X": [(X[i : i + 4], CLASSES[i : i + 4]) for i in range(0, 13, 4)], "Y": None}
    with pytest.raises(KeyboardInterrupt):
        fitted(network(), path, **batches, lr_schedule=ctrl_c_at(5.5 / 12))
    assert_identical(fitted(network(), path, **batches), fitted(network(), **batches))


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (lambda: dp.PCN(*DENSE[:1], *DENSE[3:]), {}, "the graph is not the same"),
        (lambda: network(schedule="chain"), {}, r"schedule .*\('tree' there and 'chain' here\)"),
        (lambda: network(seed=1), {}, "the seed is not the same"),
        (network, {"batch_size": 5}, "the batch_size is not"),
        (network, {"X": X + 1}, "the data is not"),
        (lambda: network().reinitialize(1), {}, "the seed is not the same"),
        (lambda: network().reinitialize(), {}, "would erase"),
        (network, {"steps": 3}, "the steps is not"),
        (network, {"lr_schedule": "cosine"}, "the lr_schedule is not"),
        (network, {"epochs": 2}, "already past epochs=2"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_and_kept(other, options, message, path):
    fitted(network(), path)
    net, contents = other(), path.read_bytes()
    before = everything(net)
    with pytest.raises(dp.CheckpointError, match=message):
        fitted(net, path, **options)
    assert_identical(everything(net), before)
    assert path.read_bytes() == contents


def test_a_file_that_fit_did_not_write_is_never_overwritten(path):
    network().save(path)
    with pytest.raises(dp.CheckpointError, match="no run of fit"):
        fitted(network(), path)
    path.write_text("notes")
    with pytest.raises(dp.CheckpointError, match="not a safetensors file"):
        fitted(network(), path)
    assert path.read_text() == "notes"


def test_a_path_that_cannot_be_written_is_found_before_training(tmp_path):
    (tmp_path / "file").touch()
    net = network()
    with pytest.raises(OSError, match="file"):
        fitted(net, tmp_path / "file" / "net")
    assert_identical(everything(net), everything(network()))


@pytest.mark.parametrize("in_batches", [False, True])
def test_one_changed_label_is_different_data(in_batches, path):
    def fit(labels):
        data = np.ones((100, 2)), labels
        net = dp.PCN(dp.Linear(2, 2), fuse=False)
        net.fit(*([[data]] if in_batches else data), checkpoint=path, progress=False)

    fit(np.zeros(100))
    fit(np.zeros(100, np.uint8))
    with pytest.raises(dp.CheckpointError, match="data is not the same"):
        fit(np.arange(100) == 1)


def test_resuming_does_not_erase_later_training(path):
    net = network()
    fitted(net, path, epochs=1)
    fitted(net)
    later = everything(net)
    with pytest.raises(dp.CheckpointError, match="would erase"):
        fitted(net, path, epochs=2)
    assert_identical(everything(net), later)
    assert_identical(fitted(net.reinitialize(0), path), fitted(network()))


def test_a_call_that_failed_at_once_does_not_block_the_mended_one(path):
    with pytest.raises(ValueError, match="steps"):
        fitted(network(), path, steps=-1)
    assert_identical(fitted(network(), path), fitted(network()))


def quick():
    return dp.PCN(dp.Linear(4, 3), batch_size=4, fuse=False).configure(seed=0, rule="backprop")


def test_resuming_does_not_erase_what_a_loaded_network_has_learned_since(path):
    fitted(quick(), path, epochs=1)
    loaded, contents = dp.load(path), path.read_bytes()
    later = fitted(loaded)
    with pytest.raises(dp.CheckpointError, match="would erase"):
        fitted(loaded, path)
    assert_identical(everything(loaded), {key: later[key] for key in everything(loaded)})
    assert path.read_bytes() == contents


@pytest.mark.parametrize("seed", [0, None])
def test_runs_from_different_weights_are_different_runs(seed, path):
    def starting_from(weights):
        net = dp.PCN(dp.Linear(4, 3), fuse=False).configure(seed=seed)
        net.load_state_dict(quick().reinitialize(weights).state_dict())
        return net

    first = fitted(starting_from(1), path, epochs=1)
    for other in (starting_from(2), dp.PCN(dp.Linear(4, 3), fuse=False).configure(seed=seed)):
        with pytest.raises(dp.CheckpointError, match="neither those that its run began with"):
            fitted(other, path)
    assert_identical(fitted(starting_from(1), path, epochs=1), first)


ROWS = TensorDataset(torch.tensor(X), torch.tensor(CLASSES))


class Augmented(Dataset):
    """It draws from every global generator; and if it has one, from a generator of its own."""

    def __init__(self, rows=range(13), own=None):
        self.rows, self.own, self.read = rows, own, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = torch.rand(()).item() + np.random.rand() + random.random()
        row = self.rows[index]
        self.read.append(row)
        return X[row] + noise + (self.own.random() if self.own else 0), CLASSES[row]


class Batches:
    """Nothing but an iterable. It may shuffle with a generator that nothing else can reach."""

    def __init__(self, rows=range(13), shuffles=False):
        self.rows, self.shuffles = np.array(rows), shuffles

    def __iter__(self):
        rows = np.random.default_rng().permutation(self.rows) if self.shuffles else self.rows
        return ((X[part], CLASSES[part]) for part in np.split(rows, [4, 8, 11]))


class Some(Numbered):
    def __init__(self, rows):
        super().__init__()
        self.rows = np.array(rows)

    def __len__(self):
        return len(self.rows)

    def batches(self, rows, seed):
        return super().batches((self.rows[numbers] for numbers in rows), seed)


FOLDS = {
    "a Dataset": lambda rows: Augmented(rows),
    "a Dataset with its own chance": lambda rows: Augmented(rows, np.random.default_rng()),
    "a DataLoader": lambda rows: DataLoader(Subset(ROWS, rows), 4),
    "a shuffling DataLoader": lambda rows: DataLoader(Augmented(rows), 4, shuffle=True),
    "a sampler": lambda rows: DataLoader(ROWS, 4, sampler=SubsetRandomSampler(rows)),
    "a source": Some,
    "an iterable": Batches,
    "a shuffling iterable": lambda rows: Batches(rows, shuffles=True),
    "an iterator": lambda rows: iter(Batches(rows)),
}


@pytest.mark.parametrize("kind", FOLDS)
def test_folds_of_one_length_are_different_runs(kind, path):
    def fit(last_row):
        fold = FOLDS[kind]([*range(11), last_row])
        return fitted(quick(), path, X=fold, Y=None, epochs=1)

    first, contents = fit(11), path.read_bytes()
    other = next(row for row in range(13) if CLASSES[row] != CLASSES[11])
    with pytest.raises(dp.CheckpointError, match="data is not the same"):
        fit(other)
    assert path.read_bytes() == contents
    assert_identical(fit(11), first)


def deeper():
    return dp.PCN(DENSE, fuse=False).configure(seed=0, inference_rate=0.1)


class Summed(Numbered):
    def checksum(self):
        return 0


@pytest.mark.parametrize("data", [{}, {"X": Summed(), "Y": None}])
def test_other_weights_or_interventions_are_named(data, path):
    def fit(**options):
        return fitted(deeper(), path, **data, **{"interventions": [dp.Clamp("h1", 0)]} | options)

    assert_identical(fit(), fit())
    with pytest.raises(dp.CheckpointError, match=r"the sample_weight is not the same\.$"):
        fit(sample_weight=np.arange(len(X)))
    for other in ([], [dp.Clamp("h1", 0, units=1)], [dp.Scale("h1", 0)]):
        with pytest.raises(dp.CheckpointError, match=r"interventions is not the same\.$"):
            fit(interventions=other)


def test_a_checkpoint_within_a_lesion_is_refused_with_advice_that_works(path):
    net = deeper()
    with net.lesion("h1", units=0):
        with pytest.raises(RuntimeError, match=r"checkpoint= cannot record a lesion.*save"):
            fitted(net, path)
        net.fit(X, CLASSES, progress=False)
    assert not path.exists()
    net.save(path)
    assert_identical(dp.load(path).state_dict(), net.state_dict())


def test_load_state_dict_takes_the_weights_alone_from_a_checkpoint(path):
    net, other = deeper(), deeper()
    fitted(net, path)
    before = everything(other)
    assert other.load_state_dict(path) == ([], [])
    assert_identical(everything(other), before | net.state_dict())
    with pytest.raises(ValueError, match=r"Unknown weight '\d"):
        dp.PCN(DENSE[0]).load_state_dict(path)


def test_other_validation_data_is_another_run(path):
    fitted(quick(), path, epochs=1, validation=(X, CLASSES))
    with pytest.raises(dp.CheckpointError, match="validation data is not the same"):
        fitted(quick(), path, validation=(X + 1, CLASSES))


def stop_at(step):
    return [lambda net, batch: batch["step"] == step]


def seeded(seed):
    for module in (random, np.random):
        module.seed(seed)
    torch.manual_seed(seed)


@pytest.mark.parametrize("steps", [[2], [4], [5, 7]], ids=str)
@pytest.mark.parametrize(
    "data",
    [
        Augmented,
        lambda: DataLoader(Augmented(), 4, shuffle=True),
        lambda: DataLoader(ROWS, 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
        Batches,
    ],
)
def test_what_shuffles_and_augments_resumes_exactly(data, steps, path):
    def run(seed, path, **options):
        seeded(seed)
        options |= {"X": data(), "Y": None, "validation": DataLoader(ROWS, 13)}
        return fitted(quick(), path, **options)

    for attempt, step in enumerate(steps):
        run(attempt, path, batch_callbacks=stop_at(step))
    assert_identical(run(9, path), run(0, None))


def test_a_shuffling_loader_resumes_exactly_between_epochs(path):
    def run(seed, path, epochs):
        seeded(seed)
        loader = DataLoader(ROWS, 4, shuffle=True)
        return fitted(quick(), path, X=loader, Y=None, epochs=epochs)

    run(0, path, 1)
    assert_identical(run(1, path, 2), run(0, None, 2))


def test_an_epoch_that_cannot_be_read_again_is_undone_and_begun_afresh(path):
    class Rotating:
        """Its order depends on how often it has been read."""

        def __init__(self, turns):
            self.turns = iter(turns)

        def __iter__(self):
            return iter(Batches(np.roll(range(13), next(self.turns))))

    def run(turns, path, **options):
        return fitted(quick(), path, X=Rotating(turns), Y=None, epochs=2, **options)

    run([0, 1], path, batch_callbacks=stop_at(6))
    assert_identical(run([2, 3, 4], path), run([0, 4], None))


def test_an_iterator_resumes_in_mid_epoch(path):
    def run(path, **options):
        return fitted(quick(), path, X=iter(Batches()), Y=None, epochs=1, **options)

    stopped = run(path, batch_callbacks=stop_at(2))
    assert_identical(run(path), run(None))
    assert "energy" not in stopped


def test_a_run_that_a_batch_callback_stopped_stays_stopped_while_it_says_so(path):
    stopped = fitted(quick(), path, batch_callbacks=stop_at(6))
    assert_identical(fitted(quick(), path, batch_callbacks=stop_at(6)), stopped)
    assert_identical(fitted(quick(), path), fitted(quick()))


def test_a_released_file_of_a_loader_resumes(path):
    """It has no checksum of such data, nor of the weights that it began with."""
    loader = {"X": DataLoader(ROWS, 4), "Y": None}
    fitted(quick(), path, **loader, batch_callbacks=stop_at(6))
    description, arrays = read(path)
    run = description["fit"]
    del run["stream"], run["first_weights"], run["settings"]["content of the data"]
    run["settings"]["checksum of the data"] = None
    write(path, description, arrays)
    resumed = fitted(quick(), path, **loader)
    assert_identical(resumed, fitted(quick(), **loader))


def test_a_file_that_is_held_open_does_not_end_training(path, monkeypatch):
    replace = Path.replace

    def refuse(draft, target):
        if target == path.resolve():
            raise PermissionError(13, "Access is denied")
        return replace(draft, target)

    fitted(quick(), path, epochs=1)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.warns(UserWarning, match="The new checkpoint is in"):
        assert_identical(fitted(quick(), path), fitted(quick()))
