import math
from dataclasses import replace

import numpy as np
import pytest

import deepity as dp
from deepity.checkpoints.networks import save
from tests.support.graphs import stack


def test_a_state_follows_each_layer_with_weights():
    net = dp.PCN(
        dp.ReLU(), dp.Linear(3, 4), dp.TanH(), dp.Linear(4, 5), dp.Linear(5, 2), dp.Sigmoid()
    )
    edges = {name: [key for key, _ in edge.layers] for name, edge in net.graph.edges.items()}
    assert edges == {"input->h1": ["0", "1"], "h1->h2": ["2", "3"], "h2->output": ["4", "5"]}


@pytest.mark.parametrize(("name", "up"), [("tree", 9), ("chain", 1)])
def test_latency_in_a_stack(name, up):
    schedule = dp.PCN(*stack(10, 2), schedule=name).schedule
    assert schedule.latency("input", "output") == (10 if name == "tree" else 1)
    assert schedule.latency("h1", "output") == up
    assert schedule.latency("output", "h1") == 9
    assert schedule.latency("h1", "input") == math.inf


def test_a_forward_cycle_is_named():
    graph = dp.Graph().node("x", 2).node("a", 2).node("b", 2)
    graph.connect("x", "a").connect("a", "b").connect("b", "a")
    with pytest.raises(ValueError, match="cycle: a -> b -> a"):
        dp.PCN(graph, inputs="x", outputs="b")


def test_splitters_place_a_pcns_states():
    layers = dp.Linear(3, 4), dp.Linear(4, 5), dp.TanH(), dp.Splitter("code"), dp.Linear(5, 2)
    net = dp.PCN(dp.Merger("code", dp.TanH(), dp.Linear(5, 3, bias=False)), *layers)
    assert net.wiring.states == ["input", "code", "output"]
    assert list(net.state_dict())[:3] == ["0.1.weight", "1.weight", "1.bias"]


def test_to_networkx_keeps_what_was_declared():
    graph = dp.Graph().node("x", 2).node("y", 2, merge="mul").connect("x", "y")
    copy = graph.connect("x", "y", name="late", delay=2).connect("y", "y").to_networkx()
    assert copy.nodes["y"]["merge"] == "mul"
    assert [
        (key, x["delay"], x["feedback"]) for *_, key, x in copy.edges(keys=True, data=True)
    ] == [
        ("x->y", None, False),
        ("late", 2, False),
        ("y->y", None, True),
    ]


@pytest.mark.parametrize("kind", [dp.PCN, dp.FeedbackNet])
@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([dp.Merger("s"), dp.Linear(2, 2)], r"Merger 's' has no Splitter.*Add Splitter\('s'\)"),
        ([dp.Merger("tip"), dp.Linear(2, 2), dp.Splitter("top")], "Did you mean 'top'"),
        ([dp.Splitter("s"), dp.Linear(2, 2), dp.Splitter("s")], "name 's' is used twice"),
        ([dp.Linear(2, 2), dp.Splitter("output")], "name 'output' is used twice"),
        (
            [dp.Merger("s"), dp.Linear(2, 3), dp.Splitter("s")],
            r"cannot add.*'input->merger0' gives \(2,\), 's->merger0' gives \(3,\)",
        ),
        ([dp.Merger("s", dp.Linear(4, 2)), dp.Linear(2, 3), dp.Splitter("s")], "Layer 0.0"),
        ([dp.Linear(2, 2), dp.Merger("s", op="concat"), dp.Splitter("s")], "Splitter 's' changes"),
        ([dp.Merger("s", op="concat"), dp.Linear(4, 2), dp.Splitter("s")], "give input_shape="),
    ],
)
def test_a_bad_list_names_the_culprit(kind, layers, message):
    with pytest.raises(ValueError, match=message):
        kind(*layers)


def pair(**options):
    return dp.Graph().node("x", 2).node("y", 2, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pair().node("x", 3), "name 'x' is used twice"),
        (lambda: pair().connect("x", "y").connect("x", "y"), "already an edge 'x->y'"),
        (lambda: pair().connect("x", "z"), "Unknown node 'z'"),
        (lambda: pair().connect("x", "y", delay=0), "delay of edge 'x->y' must be a whole"),
        (lambda: pair().connect("x", "y", delay=10**6), "delay of edge 'x->y' may be at most"),
        (lambda: dp.Merger("s", op="sum"), "Unknown op 'sum'"),
        (lambda: dp.Merger(dp.TanH()), "Merger's name must be some text"),
        (lambda: dp.PCN(pair(), inputs="x", outputs="y"), "No input reaches the output 'y'"),
        (
            lambda: dp.FeedbackNet(pair().connect("y", "x"), inputs="x", outputs="y"),
            "No input reaches the output 'y'",
        ),
        (lambda: dp.FeedbackNet(pair().connect("x", "y"), inputs="x"), "needs both inputs="),
        (lambda: dp.FeedbackNet(pair(), inputs="x", outputs="x"), "cannot be an output too"),
        (
            lambda: dp.PCN(
                pair(state=False).node("z", 2).connect("x", "y").connect("y", "z", delay=1),
                inputs="x",
            ),
            "'y->z' reads an earlier timestep of junction 'y'",
        ),
    ],
)
def test_a_bad_graph_names_the_culprit(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("kind", [dp.PCN, dp.FeedbackNet])
@pytest.mark.parametrize(
    ("activation", "weight", "outputs", "message"),
    [
        (dp.TanH(), 1, "y", "Nothing drives 'x'"),
        (None, 0.1, "y", "'x->j' ends in a junction"),
        (None, 1, ["y", "y"], "names a node twice"),
    ],
)
def test_declarations_that_could_do_nothing_are_refused(kind, activation, weight, outputs, message):
    graph = dp.Graph().node("x", 2, activation=activation).node("j", 2, state=False).node("y", 2)
    graph.connect("x", "j", weight=weight).connect("j", "y")
    with pytest.raises(ValueError, match=message):
        kind(graph, inputs="x", outputs=outputs)


@pytest.mark.parametrize(
    ("energy", "weight", "message"),
    [(None, 0.2, "weight= on edge 'x->h' would do nothing"), ("sparse", 1, "energy= on 'h' would")],
)
def test_a_feedback_network_refuses_what_it_would_ignore_unless_saved_with_it(
    energy, weight, message, tmp_path
):
    graph = pair().node("h", 2, energy=energy).connect("x", "h", weight=weight).connect("h", "y")
    with pytest.raises(ValueError, match=message):
        dp.FeedbackNet(graph, inputs="x", outputs="y")
    old = dp.PCN(graph, inputs="x", outputs="y")._snapshot()
    progress = replace(old.progress, options={}, attributes={})
    save(replace(old, kind=dp.FeedbackNet, progress=progress), tmp_path / "old")
    assert dp.load(tmp_path / "old", fuse=False).predict([1.0, 2.0]).tolist() == [1, 2]


@pytest.mark.parametrize("kind", [dp.PCN, dp.FeedbackNet])
def test_residual_junctions_are_traced_once_each(kind):
    calls = []
    half = dp.Function(lambda x: calls.append(1) or x / 2)
    depth, graph = 1200, dp.Graph().node("0", 2).node("y", 2)
    for index in range(depth):
        source, target = str(index), str(index + 1)
        graph.node(target, 2, state=False).connect(source, target, half)
        graph.connect(source, target, half, name=f"skip {index}")
    net = kind(graph.connect(str(depth), "y"), inputs="0", outputs="y", fuse=False)
    net.freeze("0->y")
    assert len(net.frozen) == len(graph.edges)
    assert net.predict([1.0, 2.0]).tolist() == [1, 2]
    assert len(calls) < 40 * depth


class Gain(dp.Layer):
    def __init__(self):
        self.factor, self.offsets, self.width = 2.0, np.zeros(2), 2

    def parameters(self, shape):
        return {"unused": dp.Parameter((self.width,), lambda rng, shape: np.ones(shape))}

    def forward(self, x, unused):
        return self.factor * x + self.offsets


@pytest.mark.parametrize("kind", [dp.PCN, dp.FeedbackNet])
def test_every_call_follows_a_layer_that_is_changed(kind, tmp_path):
    layer = Gain()
    net = kind(layer, input_shape=2)
    assert net.predict([1.0, 1.0]).tolist() == [2, 2]
    layer.factor = 3.0
    assert net.predict([1.0, 1.0]).tolist() == [3, 3]
    layer.offsets[0] = 1
    net.save(tmp_path / "net")
    for each in (net, dp.load(tmp_path / "net", custom=[Gain])):
        assert each.predict([1.0, 1.0]).tolist() == [4, 3]
    layer.width = 3
    with pytest.raises(ValueError, match=r"the weights '0\.unused' no longer fit"):
        net.predict([1.0, 1.0])


def test_every_call_follows_a_number_that_a_function_reads():
    gain = 2
    net = dp.FeedbackNet(dp.Function(lambda x: gain * x), input_shape=1, fuse=False)
    assert net.predict([1.0]) == 2
    gain = 3
    assert net.predict([1.0]) == net.run([1.0]) == 3
