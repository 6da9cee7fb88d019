"""Training a PCN with start=, mask=, tol= and sequence=."""

import numpy as np
import pytest

import deepity as dp
from tests.support.compare import assert_close, assert_identical
from tests.support.variants import everything

RNG = np.random.default_rng(0)
ROWS, RATE, STEP_SIZE = 6, 0.2, 0.05
XS, YS, H = (RNG.normal(size=(*lead, ROWS, n)) for lead, n in (((4,), 3), ((4,), 2), ((), 5)))
X, Y, HELD = XS[0], YS[0], RNG.random(YS.shape) < 0.6


def network(recurrent=False, device="cpu", fuse=False, **options):
    graph = dp.Graph().node("x", 3).node("h", 5).node("y", 2)
    graph.connect("x", "h", dp.Linear(3, 5, bias=False))
    graph.connect("h", "y", dp.TanH(), dp.Linear(5, 2, bias=False))
    if recurrent:
        graph.connect("h", "h", dp.TanH(), dp.Linear(5, 5, bias=False), feedback=True)
    net = dp.PCN(graph, inputs="x", outputs="y", dtype="float64", device=device, fuse=fuse)
    chosen = {"inference_rate": RATE, "learning_rate": STEP_SIZE, "optimizer": "SGD"}
    return net.configure(**chosen | {"seed": 0} | options)


def by_hand(weights, x, y, steps, held=True, start=None, before=None, tol=-1.0):
    """The settled states, each sample's energy and the gradients, from the equations."""
    U, V, *A = weights.values()
    drive = x @ U.T + (np.tanh(before) @ A[0].T if A else 0)
    h = drive if start is None else start
    y, running = np.where(held, y, np.tanh(h) @ V.T), np.ones((len(x), 1), bool)
    for step in range(steps):
        error = y - np.tanh(h) @ V.T
        on_h, on_y = drive - h + error @ V / np.cosh(h) ** 2, np.where(held, 0, -error)
        h, y = h + RATE * running * on_h, y + RATE * running * on_y
        running &= (np.abs(np.hstack([on_h, on_y])).max(1, keepdims=True) > tol) | (step < 1)
    own, error = h - drive, y - np.tanh(h) @ V.T
    slopes = [own.T @ x, error.T @ np.tanh(h), *([own.T @ np.tanh(before)] if A else [])]
    gradients = {key: -x / len(h) for key, x in zip(weights, slopes, strict=True)}
    return h, y, ((own**2).sum(1) + (error**2).sum(1)) / 2, gradients


def frames_by_hand(weights, ys, held, steps, learns=True, h=0 * H):
    found = []
    for x, y, mask in zip(XS, ys, held, strict=True):
        found.append(by_hand(weights, x, y, steps, mask, before=h))
        h, gradients = found[-1][0], found[-1][3]
        weights = {key: w - learns * STEP_SIZE * gradients[key] for key, w in weights.items()}
    return weights, *zip(*found, strict=True)


def test_a_step_with_a_mask_a_start_and_a_tolerance_follows_the_equations(device):
    net, spoilt = network(device=device, fuse=True), np.where(HELD[0], Y, np.nan)
    weights, given = net.state_dict(), {"mask": HELD[0], "start": {"h": H}, "tol": 0.05}
    *_, energies, gradients = by_hand(weights, X, Y, 1000, HELD[0], H, tol=0.05)
    assert_close(net.train_step(X, spoilt, **given), energies.mean())
    assert_close(net.state_dict(), {k: w - STEP_SIZE * gradients[k] for k, w in weights.items()})
    assert_close(network().gradients(X, spoilt, **given), gradients)


def test_temporal_pc_follows_the_equations(device):
    net = network(True, device, fuse=True)
    weights, hs, _, energies, _ = frames_by_hand(net.state_dict(), YS, HELD, 5, h=H)
    spoilt, given = np.where(HELD, YS, np.nan), {"mask": HELD, "state": {"h": H}}
    energy, state = net.train_step(XS, spoilt, 5, sequence=True, return_state=True, **given)
    assert_close(energy, np.mean(energies))
    assert_close(state, {"h": hs[-1]})
    assert_close(net.state_dict(), weights)


def test_queries_on_a_sequence_follow_them_too():
    net, nothing = network(True), [False] * 4
    weights, hs, ys, *_ = frames_by_hand(net.state_dict(), YS, nothing, 3, False)
    outputs, state = net.run(sequence=XS, steps=3, return_state=True)
    assert_close(outputs, np.stack(ys))
    assert_close(state, {"h": hs[-1]})
    assert_close(net.run(sequence=XS[1:], state={"h": hs[0]}, nodes="all")["h"], np.stack(hs[1:]))
    assert_close(net.predict(sequence=XS), ys[-1])
    assert_close(net.predict(sequence=XS[:, 0]), ys[-1][0])
    *_, gradients = frames_by_hand(weights, [Y] * 4, [True] * 4, 3, False)
    mean = {key: np.mean([each[key] for each in gradients], 0) for key in weights}
    assert_close(net.gradients(sequence=XS, Y=Y, steps=3), mean)


def test_fit_shuffles_all_that_belongs_to_a_row_and_scores_every_frame():
    net, twin = network(True), network(True)
    given = {"sequence": XS, "Y": YS, "steps": 4, "mask": HELD, "state": {"h": H}, "tol": 0.1}
    history = net.fit(**given, start={"h": -H}, validation=(XS, YS), progress=False)
    assert_close(history["energy"][0], twin.train_step(**given, start={"h": -H}))
    assert_close(net.state_dict(), twin.state_dict())
    assert_close(history["val_mse"][0], np.mean((twin.run(sequence=XS) - YS) ** 2))


def test_with_no_targets_the_mask_is_the_inputs_and_validation_gives_the_energy():
    graph = dp.Graph().node("h", 5).node("seen", 2).connect("h", "seen", dp.Linear(5, 2))
    graph.connect("h", "h", dp.Linear(5, 5), feedback=True)
    net = dp.PCN(graph, inputs="seen", dtype="float64", fuse=False).configure(learning_rate=0)
    spoilt = np.where(HELD, YS, np.nan)
    history = net.fit(sequence=spoilt, mask=HELD, validation=YS, progress=False)
    assert_close(history["val_energy"][0], net.train_step(sequence=YS))
    filled = net.run(sequence=spoilt, mask=HELD, steps=10)
    assert np.isfinite(filled).all()
    assert (filled == YS).tolist() == HELD.tolist()


def test_a_run_resumes_only_with_the_same_keywords(tmp_path):
    given = {"sequence": XS, "Y": YS, "mask": HELD, "tol": 0.1, "batch_size": 4, "progress": False}
    resumed, unbroken, path = network(True), network(True), tmp_path / "run"
    network(True).fit(**given, checkpoint=path)
    for other, name in (({"tol": None}, "tol"), ({"mask": ~HELD}, "data")):
        with pytest.raises(dp.CheckpointError, match=f"{name} is not the same"):
            resumed.fit(**given | other, epochs=2, checkpoint=path)
    resumed.fit(**given, epochs=2, checkpoint=path)
    unbroken.fit(**given, epochs=2)
    assert_identical(everything(resumed), everything(unbroken))


def test_a_dataloaders_sequences_have_the_batch_first():
    from torch import tensor
    from torch.utils.data import DataLoader, TensorDataset

    rows = TensorDataset(tensor(XS.swapaxes(0, 1)), tensor(YS.swapaxes(0, 1)))
    net, twin, last = network(True), network(True), np.arange(4) == 3
    net.fit(sequence=DataLoader(rows, ROWS), mask=last, progress=False)
    twin.train_step(sequence=XS, Y=YS[-1], mask=last)
    assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize("rule", ["backprop", "fixed_prediction", "z_il"])
def test_rules_that_equal_backprop_still_do_with_some_targets_missing(rule):
    net = network(rule=rule, inference_rate=None)
    U, V = net.state_dict().values()
    error = HELD[0] * (np.tanh(X @ U.T) @ V.T - Y) / ROWS
    expected = (error @ V / np.cosh(X @ U.T) ** 2).T @ X, error.T @ np.tanh(X @ U.T)
    for ours, theirs in zip(net.gradients(X, Y, mask=HELD[0]).values(), expected, strict=True):
        assert_close(ours, theirs)


def test_rows_with_no_label_teach_a_classifier_nothing():
    net, labels = network(use_cross_entropy=True), np.array([0, 1, -1, 1, -1, -1])
    some = net.gradients(X[labels >= 0], labels[labels >= 0])
    assert_close(net.gradients(X, labels, mask=labels >= 0), {k: x / 2 for k, x in some.items()})
    net.fit(X, np.eye(2)[labels], mask=labels >= 0, progress=False)


def test_equilibrium_propagation_takes_its_start_and_the_frame_before():
    plain, recurrent = network(rule="ep"), network(True, rule="ep")
    with pytest.raises(AssertionError):
        assert_close(plain.gradients(X, Y, 2, start={"h": H}), plain.gradients(X, Y, 2))
    gradients = recurrent.gradients(sequence=XS[:1], Y=Y, state={"h": H})
    on_inputs, _, on_state = gradients.values()
    deltas = np.linalg.lstsq(np.hstack([X, np.tanh(H)]).T, np.hstack([on_inputs, on_state]).T)
    assert on_state.any()
    assert deltas[1].max() < 1e-20  # one delta for each row explains both


LATE_NAN = np.where(np.arange(4)[:, None, None] == 3, np.nan, XS)
AT_ONCE = dp.Scale("x->h", 0.5, at=0)


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({"rule": "alm"}, {"tol": 0.1}, "tol cannot be used with rule='alm', which may not"),
        ({"rule": "backprop"}, {"tol": 0.1}, "tol cannot be used with rule='backprop'"),
        ({"use_ipc": True}, {"tol": 0.1}, "use_ipc=True cannot be used with tol"),
        ({"noise": 0.1}, {"tol": 0.1}, "tol cannot be used with noise"),
        ({"rule": "backprop"}, {"start": {"h": H}}, "start= cannot be used with rule="),
        ({}, {"start": {"y": Y}}, r"start\['y'\] could do nothing"),
        ({}, {"start": {"h": np.nan * H}}, r"start\['h'\] has a NaN"),
        ({}, {"mask": {"h": True}}, "clamped node 'h'"),
        ({"rule": "ep"}, {"mask": HELD[0]}, r"mask\['y'\] cannot be used with Equilibrium"),
        ({"rule": "backprop"}, {"mask": {"x": X > 0}}, "part of an input to be inferred"),
        ({}, {"X": XS, "sequence": True}, "sequence= needs an edge with feedback=True"),
        ({}, {"state": {"h": H}}, "needs sequence="),
        ({}, {"return_state": True}, "needs sequence="),
        ({"recurrent": True}, {"X": LATE_NAN, "sequence": True}, "X has a NaN"),
        ({"recurrent": True}, {"X": XS, "Y": YS[:3], "sequence": True}, "length of Y is 3"),
        ({"recurrent": True}, {"X": XS, "sequence": True, "interventions": AT_ONCE}, "at= of"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, given, message):
    net = network(**options)
    before = everything(net)
    with pytest.raises(ValueError, match=message):
        net.train_step(**{"X": X, "Y": Y} | given)
    assert_close(net.state_dict(), {key: before[key] for key in net.state_dict()}, 0)


def test_batches_cannot_be_matched_to_a_value_for_each_row():
    with pytest.raises(ValueError, match="start= has a row for each sample"):
        network().fit([(X, Y)], start={"h": H})
    with pytest.raises(ValueError, match="all rows share a mask"):
        network().fit([(X, Y)], mask=HELD[0])
