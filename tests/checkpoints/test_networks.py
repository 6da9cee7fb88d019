import copy
import inspect
import pickle
from dataclasses import dataclass, is_dataclass

import numpy as np
import pytest
import safetensors.numpy

import deepity as dp
from deepity.checkpoints.values import NETWORKS, PARTS, Encoder
from deepity.networks.network import Network
from tests.support.compare import assert_close, assert_identical
from tests.support.graphs import random_batch, random_graph, with_delays
from tests.support.variants import CLASSES, DENSE, VARIANTS, X, everything


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.safetensors"


@pytest.mark.parametrize("name", VARIANTS)
def test_loaded_pickled_and_copied_networks_train_on_identically(name, path, device):
    network, data = VARIANTS[name]
    net = network(device=device)
    net.fit(**data, progress=False)
    net.save(path)
    twins = [dp.load(path, device), pickle.loads(pickle.dumps(net)), copy.deepcopy(net)]
    for twin in twins:
        assert (type(twin), twin.schedule.name) == (type(net), net.schedule.name)
        assert_identical(everything(twin), everything(net))
    for each in (net, twins[0]):
        each.fit(**data, progress=False)
    assert_identical(everything(twins[0]), everything(net))
    assert_identical(everything(twins[1]), everything(twins[2]))


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_come_back_whole(seed, schedule, path):
    graph = with_delays(random_graph(seed, widths=(1, 3, 17)), seed)
    net = dp.PCN(graph, inputs="x", outputs="y", schedule=schedule, fuse=False).configure(seed=seed)
    net.save(path)
    loaded, (x, _) = dp.load(path), random_batch(graph, 3)
    assert (loaded.graph.nodes, loaded.graph.edges) == (graph.nodes, graph.edges)
    assert_identical(*(each.settle({"x": x}, 5).states for each in (loaded, net)))


def test_every_built_in_part_and_network_can_be_saved():
    kinds = dp.Layer, dp.Energy, dp.Optimizer, dp.Splitter, dp.Merger, Network
    kinds += dp.Rule, dp.Solver, dp.L1, dp.Sign
    public = {
        name: x
        for name, x in inspect.getmembers(dp, inspect.isclass)
        if issubclass(x, kinds) and not inspect.isabstract(x) and x is not dp.Rule
    }
    assert set(public) == {*NETWORKS, *PARTS}
    assert all(is_dataclass(public[name]) for name in PARTS)
    assert set(NETWORKS) <= set(VARIANTS)


def test_every_published_model_saves_without_custom_parts():
    encoder = Encoder()
    # The first three return networks, which their own tests save. The last is not a model.
    for name in sorted({*dp.models.__all__} - {"cornet_rt", "prednet", "predify", "sample_text"}):
        encoder.value(getattr(dp.models, name)(*["BLT"] * (name == "spoerer")))
    assert not encoder.custom


def test_the_weights_are_in_the_file_under_their_pytorch_names(path):
    net = VARIANTS["ConvolutionalPCN"][0]()
    net.save(path)
    arrays, weights = safetensors.numpy.load_file(path), net.state_dict()
    assert_identical({key: arrays[key] for key in weights}, weights)


def test_a_checkpoint_moves_between_devices(path, device):
    net = VARIANTS["DKPPCN"][0](device=device)
    net.train_step(X, CLASSES)
    net.save(path)
    moved = dp.load(path, fuse=False)
    assert moved.train_step(X, CLASSES) == pytest.approx(net.train_step(X, CLASSES), 1e-4)
    assert_close(moved.state_dict(), net.state_dict(), 1e-4)
    assert_identical(everything(pickle.loads(pickle.dumps(moved))), everything(moved))


def test_a_loaded_network_cannot_be_configured_by_mistake(path):
    dp.PCN(*DENSE).save(path)
    with pytest.raises(RuntimeError, match="would erase its weights"):
        dp.load(path).configure()


def test_a_loaded_feedback_network_still_slices(path):
    net = VARIANTS["FeedbackChain"][0]()
    net.save(path)
    assert list(dp.load(path)) == list(net)
    assert_identical(dp.load(path)[:4].state_dict(), net[:4].state_dict())


def test_a_lesion_is_never_lost_silently(path):
    net = VARIANTS["FeedbackChain"][0]()
    with net.lesion(*net.graph.feedback_edges):
        np.testing.assert_array_equal(copy.deepcopy(net).predict(X, 4), net.predict(X, 4))
        with pytest.raises(RuntimeError, match="lose the lesion"):
            net.save(path)


class Scale(dp.Layer):
    def __init__(self, start, squash):
        self.start, self.squash, self.notes = start, squash, [{"a": np.inf, 2: np.float32(1)}]

    def parameters(self, shape):
        return {"gain": dp.Parameter(shape, lambda rng, shape: self.start)}

    def forward(self, x, gain):
        return self.squash(x * gain) + self.start


@dataclass(frozen=True)
class Sign(dp.Optimizer):
    boost: float

    def update(self, weight, gradient, state, rate, decay):
        return weight - self.boost * rate * dp.ops.tanh(1e3 * gradient), {}


class Mine(dp.PCN):
    pass


def cube(x):
    return x * x * x


def test_a_users_own_parts_come_from_the_caller_and_their_settings_from_the_file(path):
    layers = Scale(np.arange(4.0), cube), Scale(np.ones(4), dp.ops.tanh), dp.Linear(4, 3)
    net = Mine(*layers, input_shape=4).configure(optimizer=Sign(2.0), seed=0)
    net.save(path)
    with pytest.raises(dp.CheckpointError, match=r"needs 'Mine', 'Scale', 'cube', 'Sign'"):
        dp.load(path)
    loaded = dp.load(path, custom=[Mine, Scale, Sign, cube])
    assert type(loaded) is Mine
    assert loaded.wiring.layers[0].notes == [{"a": np.inf, 2: 1.0}]
    assert loaded.train_step(X / 9, CLASSES) == net.train_step(X / 9, CLASSES)
    assert_identical(everything(loaded), everything(net))


def test_functions_of_one_name_are_told_apart(path):
    double, negate = lambda x: 2 * x + 1, lambda x: -x
    dp.PCN(dp.Function(double), dp.Function(negate), input_shape=1).save(path)
    with pytest.raises(dp.CheckpointError, match="needs '<lambda>#2'"):
        dp.load(path, custom=[double])
    for custom in ([double, negate], {"<lambda>#2": negate, "<lambda>": double}):
        assert dp.load(path, custom=custom).predict([[1]]) == -3


def test_a_users_class_is_not_taken_for_the_built_in_one_of_its_name(path):
    relu = type("ReLU", (dp.ReLU,), {"forward": lambda self, x: -x})
    dp.PCN(relu(), input_shape=1).save(path)
    with pytest.raises(dp.CheckpointError, match="needs 'ReLU'"):
        dp.load(path)


def test_a_subclasss_attributes_survive_pickling_and_copying():
    net = Mine(*DENSE)
    net.notes = ["first try"]
    for twin in (pickle.loads(pickle.dumps(net)), copy.deepcopy(net)):
        assert twin.notes == net.notes
        assert twin.notes is not net.notes


def test_a_rate_set_before_configure_outlasts_copying():
    net = dp.PCN([2, 3, 1])
    net.set_learning_rate(0.25)
    for each in (pickle.loads(pickle.dumps(net)), copy.deepcopy(net), net):
        assert each.configure().learning_rate == 0.25
        assert copy.deepcopy(each).configure().learning_rate == 1e-3
