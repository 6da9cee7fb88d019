import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import deepity as dp
from deepity import plot
from deepity.plot.style import FEEDBACK, FORWARD, LATERAL
from tests.support.graphs import ladder

X = np.random.default_rng(0).normal(size=(6, 4))


@pytest.fixture
def ax():
    """Axes that must then draw without an error or a warning."""
    figure = Figure(figsize=(4, 3), dpi=40)
    yield figure.subplots()
    figure.draw_without_rendering()


@pytest.fixture
def net():
    return dp.PCN(ladder(3), inputs="x", outputs="h3", fuse=False).configure(seed=0)


def test_a_graph_has_an_arrow_for_each_edge(ax):
    graph = ladder(2).node(r"$\odd$", 4).connect("h1", r"$\odd$").connect("h1", "h1", delay=2)
    net = dp.PCN(graph, inputs="x")
    with net.lesion("h2->h1"):
        assert plot.graph(net, ax) is ax
    assert [arrow.get_linestyle() for arrow in ax.patches] == ["-", "-", ":", "-", "-"]
    assert [text.get_text() for text in ax.texts][::4] == ["x\n4", "delay 2"]


def test_a_schedule_fills_what_the_source_has_reached(net, ax):
    assert plot.schedule(net, steps=4, source="h3", ax=ax) is ax
    filled = [(row.get_facecolors()[:, 0] < 1).sum() for row in ax.collections]
    assert filled == [0, 4, 4, 5]  # h1 and h3 share the term of h2


def test_flow_is_blank_before_the_latency(net, ax):
    response = net.response("x", steps=4)
    cells = plot.flow(response, ax).collections[0].get_array()
    assert list(cells.mask.sum(1)) == [response.latency(name) for name in net.wiring.states]


def test_energy_has_a_curve_for_each_layer(net, ax):
    settled = net.settle({"x": X, "h3": X}, 5, record=True)
    ends = [line.get_ydata()[5] for line in plot.energy(settled, ax).lines]
    assert ends == pytest.approx([x.mean() for x in settled.energies.values()])
    with pytest.raises(ValueError, match="record=True"):
        plot.energy(net.settle({"x": X}, 5), ax)


def test_history_has_axes_for_each_metric(net):
    plt.switch_backend("agg")
    history = net.fit(X, X, epochs=3, validation=(X, X), progress=False)
    axes = plot.history(history)
    plt.close(axes[0].figure)
    curves = {ax.get_title(): list(ax.lines[0].get_ydata()) for ax in axes}
    assert curves == {name: history[name] for name in ("energy", "val_mse")}


@pytest.mark.parametrize("shape", [(3, 4), (3, 2, 2), (3, 1, 2, 2)])
def test_images_are_tiled_in_reading_order(shape, ax):
    grid = plot.images(np.arange(12).reshape(shape), columns=2, ax=ax).images[0].get_array()
    inside = np.ix_([1, 2, 5, 6], [1, 2, 5, 6])
    expected = [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 11, 11], [10, 11, 11, 11]]
    np.testing.assert_allclose(grid[..., 0][inside] * 11, expected)


def test_images_of_no_known_shape_are_refused(ax):
    with pytest.raises(ValueError, match=r"not \(3, 6\).*give shape="):
        plot.images(np.ones((3, 6)), ax=ax)
    assert plot.images(np.ones((3, 6)), shape=(3, 1, 2), ax=ax) is ax


def areas():
    """Two areas side by side, and one above them."""
    graph = dp.Graph().node("x", 2).node("a", 2).node("b", 2).node("top", 2)
    for source, target in ["xa", "xb", "ab", ("b", "top")]:
        graph.connect(source, target)
    return graph.connect("b", "a", feedback=True).connect("top", "a", feedback=True)


def test_lateral_edges_are_told_from_top_down_ones(ax):
    colors = [to_hex(arrow.get_edgecolor()) for arrow in plot.graph(areas(), ax).patches]
    assert colors == [FORWARD, FORWARD, LATERAL, FORWARD, LATERAL, FEEDBACK]
    assert [text.get_position()[0] for text in ax.texts] == [0, 1, 1, 2]


def test_a_matrix_has_a_cell_for_each_edge(ax):
    cells = plot.matrix(areas(), ax).images[0].get_array()
    assert [to_hex(x) for x in cells[1]] == [FORWARD, "#ffffff", LATERAL, FEEDBACK]


def test_nodes_go_where_they_are_put(ax):
    pos = {"x": (0, 0), "a": (0, 0.1), "b": (0.2, 0), "top": (0.2, 0.1)}
    texts = plot.graph(areas(), ax, pos).texts
    np.testing.assert_allclose([x.get_position() for x in texts], 10 * np.array([*pos.values()]))
    with pytest.raises(ValueError, match="none for 'a'"):
        plot.graph(areas(), ax, {"x": (0, 0)})


def test_no_two_of_thirty_areas_overlap():
    plt.switch_backend("agg")
    ax = plot.graph(dp.Graph.from_networkx(nx.gnm_random_graph(30, 228, 0, True), 0, shape=16))
    ax.figure.draw_without_rendering()
    boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts]
    plt.close(ax.figure)
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 30


def test_activity_has_a_line_for_each_unit(ax):
    frames = np.random.default_rng(0).normal(size=(5, 3, 4))
    lines = plot.activity({"h": frames}, sample=1, units=2, ax=ax).lines
    expected = [*frames[:, 1, :2].T, frames[:, 1].mean(1)]
    np.testing.assert_allclose([line.get_ydata() for line in lines], expected)
