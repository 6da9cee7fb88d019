"""What a network's model, executor and lesions promise, for either kind of network."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import deepity as dp

X = np.random.default_rng(0).normal(size=(5, 4))
EDGES = ("a->y", "b->y", "c->y")


@pytest.fixture(params=[dp.PCN, dp.FeedbackChain])
def net(request):
    graph = dp.Graph().node("x", 4).node("y", 2)
    for name in "abc":
        graph.node(name, 3).connect("x", name, dp.Linear(4, 3)).connect(name, "y", dp.Linear(3, 2))
    return request.param(graph, inputs="x", outputs="y").configure(seed=0)


def lesioned(net, *edges):
    with net.lesion(*edges):
        return net.predict(X, 4)


def test_each_thread_has_its_own_lesion(net):
    expected, intact = [lesioned(net, edge) for edge in EDGES], net.predict(X, 4)
    all_in = threading.Barrier(len(EDGES))

    def experiment(edge):
        with net.lesion(edge):
            all_in.wait()
            output = net.predict(X, 4)
        return output, net.predict(X, 4)

    with ThreadPoolExecutor(len(EDGES)) as pool:
        within, after = zip(*pool.map(experiment, EDGES), strict=True)
    np.testing.assert_array_equal(within, expected)
    np.testing.assert_array_equal([*after, net.predict(X, 4)], [intact] * 4)


def test_a_worker_must_say_whether_it_shares_the_main_threads_lesion(net):
    intact = net.predict(X, 4)
    with ThreadPoolExecutor(1) as pool, net.lesion("a->y"):
        with pytest.raises(RuntimeError, match="only in the thread that makes it"):
            pool.submit(net.predict, X, 4).result()
        np.testing.assert_array_equal(pool.submit(lesioned, net).result(), intact)


def test_lesions_nest_and_leave_setters_in_force(net):
    both = lesioned(net, "a->y", "b->y")
    with net.lesion("a->y"):
        np.testing.assert_array_equal(lesioned(net, "b->y"), both)
        net.set_learning_rate(0.0)
        before = net.state_dict()["b->y.0.weight"]
        net.train_step(X, X[:, :2], 4)
        np.testing.assert_array_equal(net.state_dict()["b->y.0.weight"], before)
        assert net.wiring.cut == {"a->y"}
    assert net.learning_rate == 0
    assert not net.wiring.cut


def test_going_in_and_out_of_a_lesion_compiles_nothing(net, monkeypatch):
    lesioned(net), lesioned(net, "a->y")
    monkeypatch.setattr(net._executor.workspace, "compile", None)
    lesioned(net), lesioned(net, "a->y")


@pytest.mark.parametrize(("name", "repair"), [("lmbda", "configure"), ("learning_rate", "set_")])
def test_assigning_to_an_option_is_refused(net, name, repair):
    with pytest.raises(AttributeError, match=f"{name} would not change the network.*{repair}"):
        setattr(net, name, 0.2)


def test_a_network_prints_as_the_call_that_builds_it():
    net = dp.DKPPCN(dp.Linear(4, 8), dp.TanH(), dp.Linear(8, 3)).configure(nudge=0.5)
    assert repr(net) == (
        "DKPPCN(Linear(4, 8), TanH(), Linear(8, 3), schedule='tree', device='cpu')"
        ".configure(nudge=0.5)"
    )
    assert "<94 more>" in repr(dp.PCN([dp.Linear(2, 2) for _ in range(100)]))
