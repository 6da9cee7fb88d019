"""Graphs made from other graphs."""

import networkx as nx
import numpy as np
import pytest

import deepity as dp
from tests.support.compare import assert_close
from tests.support.graphs import ladder

X = np.random.default_rng(0).normal(size=(6, 4))


def test_a_graph_included_twice_has_two_sets_of_weights():
    part = ladder(2).connect("h1", "h1", name="late", delay=2)
    graph = dp.Graph().include(part, "a").include(part, "b").connect("a.h2", "b.x")
    whole = dp.FeedbackChain(graph, inputs="a.x", outputs="b.h2", fuse=False).configure(seed=0)
    alone, frames = dp.FeedbackChain(part, inputs="x", outputs="h2", fuse=False), [X] * 4
    for prefix in ("a.", "b."):
        weights = whole.state_dict().items()
        alone.load_state_dict(
            {k.replace(prefix, ""): w for k, w in weights if k.startswith(prefix)}
        )
        frames = alone.run(sequence=frames)
    assert_close(whole.run(X, 4), frames, 1e-6)
    with pytest.raises(ValueError, match=r"'a\.x' is used twice"):
        graph.include(part, "a")


def test_networkx_gives_back_what_it_was_given():
    layers = dp.Linear(4, 3), dp.Merger("s", dp.Linear(2, 3)), dp.Linear(3, 2), dp.Splitter("s")
    graph = dp.PCN(*layers).graph.node("slow", 2, tau=3).connect("s", "slow", error="e", weight=2)
    twin = dp.Graph.from_networkx(graph.to_networkx())
    assert (twin.nodes, twin.edges) == (graph.nodes, graph.edges)


def test_only_edges_that_close_cycles_become_feedback():
    given = nx.DiGraph(["ba", "ab", "xa", "bc", "xc", "cc", "cd", "dc"])
    given.edges["c", "d"]["feedback"] = True
    given.nodes["x"]["shape"] = 4
    graph = dp.Graph.from_networkx(given, shape=2, activation=dp.TanH(), tau=2)
    assert sorted(graph.feedback_edges) == ["b->a", "c->c", "c->d"]
    assert dp.FeedbackNet(graph, inputs="x", outputs="d", fuse=False).predict(X).shape == (6, 2)


def test_an_undirected_graphs_weights_go_to_the_function():
    given = nx.Graph([(0, 1, {"weight": 3}), (1, 2, {"weight": 0.5})])

    def scaled(source, target, attributes):
        return dp.Function(lambda x: attributes["weight"] * x)

    graph = dp.Graph.from_networkx(given, 2, scaled, shape=4)
    assert sorted(graph.feedback_edges) == ["0->1", "1->2"]
    assert_close(
        dp.FeedbackChain(graph, inputs="2", outputs="0", fuse=False).predict(X, 1), 1.5 * X, 1e-6
    )


@pytest.mark.parametrize("ends", [(0, "3"), ("3", 0), ([0], ["3"])])
def test_a_number_for_a_name_is_refused_with_its_string(ends):
    graph = dp.Graph.from_networkx(nx.cycle_graph(5), inputs=0, shape=2)
    with pytest.raises(ValueError, match="Write '0', not 0"):
        dp.FeedbackNet(graph, inputs=ends[0], outputs=ends[1])
