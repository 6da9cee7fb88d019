"""Latencies, responses, lesions and summaries, for both kinds of network."""

import math
from dataclasses import replace

import numpy as np
import pytest

import deepity as dp
from tests.support.compare import assert_close, assert_identical
from tests.support.graphs import ladder, random_graph, with_delays

X = np.random.default_rng(0).normal(size=(6, 4))


@pytest.fixture(params=[dp.FeedbackNet, dp.PCN])
def kind(request):
    return request.param


@pytest.mark.parametrize(
    ("kind", "error", "chain", "tree"),
    [
        (dp.FeedbackNet, None, (1, 9, 1), (10, 9, 9)),
        (dp.PCN, "down", (1, 9, 1), (10, 9, 9)),
        # Merged into one prediction, the layers above and below share its error, and so touch.
        (dp.PCN, None, (1, 5, 1), (5, 5, 5)),
    ],
)
def test_ten_layers_that_each_feed_back(kind, error, chain, tree, schedule, device):
    net = kind(ladder(10, error=error), inputs="x", outputs="h10", schedule=schedule, device=device)
    net.configure(seed=0)
    pairs = [("x", "h10"), ("h10", "h1"), ("h1", "h10")]
    for (a, b), latency in zip(pairs, chain if schedule == "chain" else tree, strict=True):
        assert net.schedule.latency(a, b) == net.response(a).latency(b) == latency
    assert net.dtype == "float32"


@pytest.mark.parametrize("seed", range(6))
def test_on_random_graphs_states_change_exactly_at_their_latency(seed, kind, schedule):
    graph = random_graph(seed, widths=(2, 3, 5), activations=(dp.TanH(), dp.Sigmoid()))
    graph = with_delays(graph, seed) if seed % 2 else graph
    net = kind(graph, inputs="x", outputs="y", schedule=schedule, fuse=False).configure(seed=seed)
    # Concatenated parts share a PCN's term without touching, and a product can start at zero.
    merges = {graph.nodes[edge.target].merge for edge in graph.edges.values()}
    is_generic = "mul" not in merges and (kind is dp.FeedbackNet or "concat" not in merges)
    if not is_generic:
        assert all(measured >= computed for measured, computed in latencies(net))
        net = kind(summed(graph), inputs="x", outputs="y", schedule=schedule, fuse=False)
    assert all(measured == computed for measured, computed in latencies(net.configure(seed=seed)))


def latencies(net):
    for a in net.wiring.states:
        response = net.response(a)
        yield from ((response.latency(b), net.schedule.latency(a, b)) for b in net.wiring.states)


def summed(graph):
    """The same topology, with every merge a sum."""
    graph = graph.copy()
    graph.nodes = {name: replace(x, merge="add", shape=(3,)) for name, x in graph.nodes.items()}
    for name, edge in graph.edges.items():
        graph.edges[name] = replace(edge, layers=((f"{name}.0", dp.Linear(3, 3)),))
    return graph


@pytest.mark.parametrize("options", [{"dist": "normal(0,2)"}, {"noise": 0.1, "init": "random"}])
def test_both_runs_of_a_response_share_their_rate_and_their_noise(options):
    net = dp.PCN(ladder(5, error="down"), inputs="x", outputs="h5", fuse=False)
    response = net.configure(seed=0, **options).response("h5", size=10)
    assert [response.latency(f"h{layer}") for layer in range(1, 6)] == [4, 3, 2, 1, 0]


def test_a_response_is_the_size_of_the_change(device):
    graph = dp.Graph().node("x", 4).node("a", 4).node("b", 4).connect("x", "a")
    graph.connect("a", "b", dp.Function(lambda a: 3 * a)).connect("b", "b")
    response = dp.FeedbackTree(graph, inputs="x", outputs="b", device=device).response("a", X, 3)
    assert_close(response.changes, {"x": [0] * 4, "a": [1] * 4, "b": [0, 3, 6, 9]})
    assert response.latency("x") == math.inf


def test_both_schedules_settle_a_convex_cyclic_pcn_to_the_same_point(device):
    graph = ladder(4).connect("h2", "h2", dp.Linear(4, 4)).connect("h1", "h3", dp.Linear(4, 4))
    graph.edges = {name: replace(e, layers=e.layers[-1:]) for name, e in graph.edges.items()}
    tree = dp.PCN(graph, inputs="x", outputs="h4", dtype="float64", device=device)
    tree.configure(seed=0, dist="normal(0,0.2)", inference_rate=0.2)
    clamp = {"x": X, "h4": X[::-1]}
    ends = [net.settle(clamp, 5000, tol=1e-12) for net in (tree, tree.with_schedule("chain"))]
    assert all(end.converged.all() for end in ends)
    assert ends[0].steps != ends[1].steps
    assert_close(ends[0].states, ends[1].states, 1e-9)


def test_a_lesion_equals_zero_weights_and_is_undone(kind, schedule, device):
    graph = ladder(3)
    graph.nodes["h2"] = replace(graph.nodes["h2"], activation=dp.Sigmoid(), energy="gaussian")
    net = kind(graph, inputs="x", outputs="h3", schedule=schedule, dtype="float64", device=device)
    zeroed, weights = net.configure(seed=0).with_schedule(schedule), net.state_dict()
    cut = ("h1->h2", "h3->h2")
    zeroed.load_state_dict({key: w * (not key.startswith(cut)) for key, w in weights.items()})
    intact = net.predict(X, 6)
    with pytest.raises(KeyboardInterrupt), net.lesion(cut[0]):  # noqa: PT012
        with net.lesion(("h3", "h2")):
            assert_close(net.predict(X, 6), zeroed.predict(X, 6))
        assert net.schedule.latency("x", "h3") == math.inf or kind is dp.PCN
        raise KeyboardInterrupt
    np.testing.assert_array_equal(net.predict(X, 6), intact)
    assert net.schedule.latency("x", "h3") <= 3


def test_lesioned_edges_carry_nothing_and_do_not_learn(kind, device):
    net = kind(ladder(3), inputs="x", outputs="h3", device=device).configure(seed=0, lmbda=0.1)
    net.train_step(X, X)
    before = net.state_dict()
    with net.lesion(*net.graph.feedback_edges, "h1->h2"):
        assert net.response("h3", steps=6).latency("h1") == math.inf
        assert net.schedule.latency("h3", "h1") == math.inf
    with net.lesion(*net.graph.feedback_edges):
        net.train_step(X, X)
    still = {key for key, w in net.state_dict().items() if np.array_equal(w, before[key])}
    assert {key.split(".")[0] for key in still} == {"h2->h1", "h3->h2"}


@pytest.mark.parametrize(("op", "expected"), [("mul", X), ("concat", np.hstack([X, 0 * X]))])
def test_a_lesioned_merger_drops_out(op, expected):
    layers = dp.Splitter("s"), dp.Merger("s", dp.Linear(4, 4), op=op)
    net = dp.FeedbackChain(*layers, input_shape=4, dtype="float64")
    with net.lesion(net[1]):
        assert_identical({"y": net.predict(X, 3)}, {"y": expected})


@pytest.mark.parametrize(
    ("merge", "cut", "expected"),
    [
        (lambda a, b: a - b, "a", -np.tanh(X)),
        (lambda a, b: a - b, "b", X),
        (dp.ops.maximum, "b", np.maximum(X, 0)),
        ("mul", "a", 0 * X),
        ("mul", "b", 0 * X),
    ],
)
def test_a_lesioned_edge_carries_zeros_into_any_merge(kind, merge, cut, expected):
    graph = dp.Graph().node("x", 4).node("y", 4, merge)
    graph.connect("x", "y", name="a").connect("x", "y", dp.TanH(), name="b")
    net = kind(graph, inputs="x", outputs="y", dtype="float64", fuse=False)
    with net.lesion(cut):
        assert_close(net.predict(X), expected)


@pytest.mark.parametrize("units", [None, [0, 2], slice(1, 3), 3])
def test_lesioned_units_equal_zeros_in_the_weights_that_drive_them(kind, units, schedule, device):
    net = kind(
        ladder(3), inputs="x", outputs="h3", schedule=schedule, dtype="float64", device=device
    )
    net.configure(seed=0, **{"inference_rate": 0.1} if kind is dp.PCN else {})
    zeroed, weights = net.with_schedule(schedule), net.state_dict()
    chosen = slice(None) if units is None else units
    for key, w in weights.items():
        if "->h2." in key:
            w[chosen] = 0
        elif key.startswith("h2->") and w.ndim == 2:
            w[:, chosen] = 0
    zeroed.load_state_dict(weights)
    with net.lesion("h2", units=units):
        assert_close(net.predict(X, 6), zeroed.predict(X, 6))
        assert (net.schedule.latency("h1", "h3") == math.inf) == (units is None)
        with pytest.raises(RuntimeError, match="lose the lesion"):
            net.with_schedule("tree")


def test_units_that_cannot_be_lesioned_are_refused():
    net = dp.PCN(ladder(2), inputs="x", outputs="h2").configure(use_cross_entropy=True)
    for name, units, message in [("h1", [4], r"of shape \(4,\)"), ("h2", 0, "cannot be silenced")]:
        with pytest.raises(ValueError, match=message), net.lesion(name, units=units):
            pass


def test_a_lesion_names_what_exists_or_nothing():
    net = dp.PCN(ladder(2), inputs="x")
    with (
        pytest.raises(ValueError, match=r"'h2->h11'\. Did you mean 'h2->h1'"),
        net.lesion("h2->h11"),
    ):
        pass
    with net.lesion():
        assert "lesioned" not in net.summary()


def test_the_summary_names_the_edges_that_cannot_learn():
    graph = ladder(2).node("aside", (1, 2, 2))
    graph.connect("h1", "aside", dp.Linear(4, 4, bias=False), dp.Reshape(1, 2, 2), delay=2)
    net = dp.FeedbackTree(graph, inputs="x", outputs="h2")
    assert net.summary(steps=3).splitlines() == [
        "FeedbackTree, tree schedule, 76 parameters",
        "",
        "state  shape      latency from x  latency to h2",
        "x      4          0               2",
        "h1     4          1               1",
        "h2     4          2               0",
        "aside  1 x 2 x 2  3               never",
        "",
        "edge       kind              layers                                      parameters",
        "x->h1      forward           TanH(), Linear(4, 4)                        20",
        "h1->h2     forward           TanH(), Linear(4, 4)                        20",
        "h2->h1     feedback          TanH(), Linear(4, 4)                        20"
        "          needs 4 steps to learn",
        "h1->aside  forward, delay 2  Linear(4, 4, bias=False), Reshape(1, 2, 2)  16"
        "          no gradient",
    ]
    assert not net.gradients(X, X)["h1->aside.0.weight"].any()
    assert dp.PCN(graph, inputs="x", outputs="h2").summary().count("no gradient") == 1
