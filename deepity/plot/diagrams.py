"""A network's graph, and its schedule unrolled in time."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from deepity.errors import whole_number
from deepity.graphs.graph import Graph, Node
from deepity.graphs.schedules import Schedule
from deepity.graphs.wiring import Wiring
from deepity.plot.layout import COLORS, Point, edge_kinds, given_places, in_columns, on_a_circle
from deepity.plot.style import FAINT, FEEDBACK, FORWARD, count_along_x, new_axes, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from deepity.networks.network import Network

MERGE_SIGNS = {"add": "+", "mul": r"$\times$", "concat": "||"}
CLEARANCE = 0.35  # from an arrow to the centre of a node that it passes, in columns
MANY_EDGES = 40  # beyond which nodes go round a circle, and arrows are thin


def graph(
    net: Network[Any] | Graph,
    ax: Axes | None = None,
    pos: Mapping[str, Sequence[float]] | None = None,
) -> Axes:
    """Forward edges are blue, top-down ones orange, lateral ones green, and lesioned ones dotted.

    Nodes run from left to right; or in a long or dense graph, clockwise round a circle.
    `pos` gives each an (x, y) instead, as NetworkX's layouts do.
    """
    wiring = _wiring(net)
    kinds, is_dense = edge_kinds(wiring), len(wiring.edges) > MANY_EDGES
    columns = in_columns(wiring, kinds) if pos is None and not is_dense else None
    places = given_places(wiring, pos) if pos is not None else columns or on_a_circle(wiring)
    across, up = zip(*places.values(), strict=True)
    width, height = max(across) - min(across), max(up) - min(up)
    ax = ax or new_axes(1.1 * width + 1.4, 1.1 * height + 1.9)
    boxes = {name: _node(ax, places[name], node) for name, node in wiring.nodes.items()}
    bends: dict[tuple[str, str], float] = {}
    extent = [(x + 0.5 * side, y + 0.3 * side) for x, y in places.values() for side in (-1, 1)]
    for edge in wiring.edges.values():
        start, end, pair = places[edge.source], places[edge.target], (edge.source, edge.target)
        color = COLORS[kinds[edge.name]]
        style: dict[str, Any] = {
            "color": color,
            "linestyle": ":" if edge.name in wiring.cut else "-",
        }
        style |= {"linewidth": 0.6, "alpha": 0.7} if is_dense else {}
        if start == end:
            start, end = ((start[0] + side, start[1] + 0.2) for side in (-0.1, 0.1))
            bends[pair] = bends.get(pair, 1) + 1.5
        else:
            style |= {"patchA": boxes[edge.source], "patchB": boxes[edge.target]}
            first = 0.4 * edge.feedback if columns else 0.06 + (pos is None) * _inward(start, end)
            least = bends[pair] + 0.3 if pair in bends else first
            others = () if is_dense else set(places.values()) - {start, end}
            bends[pair] = _clear_bend(start, end, least, others)
        _arrow(ax, start, end, bends[pair], **style)
        path = [_along(start, end, bends[pair], part / 4) for part in (1, 2, 3)]
        extent += [(x + side, y + side) for x, y in path for side in (-0.15, 0.15)]
        if edge.delay:
            label = {"size": 8, "ha": "center", "va": "center", "bbox": {"color": "w", "pad": 1}}
            ax.text(*path[1], f"delay {edge.delay}", label, color=color, zorder=5)
    across, up = zip(*extent, strict=True)
    ax.set(xlim=(min(across), max(across)), ylim=(min(up), max(up)), aspect="equal")
    ax.set_axis_off()
    if is_dense:
        _legend(ax, kinds.values())
    return ax


def matrix(net: Network[Any] | Graph, ax: Axes | None = None) -> Axes:
    """A row for each target and a column for each source, in `graph`'s colours. Lesioned edges are
    pale. Nodes come in the order of the forward edges, so those lie below the diagonal."""
    from matplotlib.colors import to_rgba

    wiring = _wiring(net)
    kinds, count = edge_kinds(wiring), len(wiring.order)
    place = {name: index for index, name in enumerate(wiring.order)}
    cells = np.ones((count, count, 4))
    for name, edge in wiring.edges.items():
        color = to_rgba(COLORS[kinds[name]], 0.25 if name in wiring.cut else 1)
        cells[place[edge.target], place[edge.source]] = color
    ax = ax or new_axes(0.17 * count + 2, 0.17 * count + 2)
    ax.imshow(cells)
    for axis, turn in ((ax.xaxis, 90), (ax.yaxis, 0)):
        axis.set_ticks(range(count), [*map(plain, place)], size=8, rotation=turn)
        axis.set_ticks(np.arange(count + 1) - 0.5, minor=True)
    ax.grid(which="minor", color=FAINT, linewidth=0.5)
    ax.tick_params(which="both", length=0)
    ax.set(xlabel="from", ylabel="to")
    _legend(ax, kinds.values())
    return ax


def schedule(
    net: Network[Any] | Schedule,
    steps: int | None = None,
    source: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each state at each timestep, with an arrow for each read.

    What a disturbance of `source` can have reached is in colour; by default that is the input.
    """
    timing = net if isinstance(net, Schedule) else net.schedule
    wiring = timing.wiring
    rows = {name: row for row, name in enumerate(wiring.states)}
    source = (*wiring.inputs, *rows)[0] if source is None else source
    latencies = timing.latencies(source)
    steps = max(*latencies.values(), 2) + 1 if steps is None else whole_number("steps", steps)
    ax = ax or new_axes(0.55 * steps + 1.6, 0.45 * len(rows) + 1.1)

    def is_reached(name: str, step: int) -> bool:
        return step >= latencies.get(name, math.inf)

    for a, b, lag in timing.reads:
        for step in range(max(lag, 1), steps + 1):
            carries = is_reached(a, step - lag)
            color = FAINT if not carries else FORWARD if rows[a] < rows[b] else FEEDBACK
            bend = 0.3 if (lag == 0 and abs(rows[a] - rows[b]) > 1) or (a == b and lag > 1) else 0
            ends = (step - lag, rows[a]), (step, rows[b])
            _arrow(ax, *ends, bend, color=color, shrinkA=5, shrinkB=5, zorder=1 + carries)
    for name, row in rows.items():
        fills = ["#2d3748" if is_reached(name, step) else "white" for step in range(steps + 1)]
        ax.scatter(range(steps + 1), [row] * (steps + 1), 50, fills, edgecolors="#718096", zorder=3)
    ax.set_yticks(range(len(rows)), [*map(plain, rows)])
    ax.set(title=timing.name, xlim=(-0.5, steps + 0.5), ylim=(-0.5, len(rows) - 0.5))
    count_along_x(ax, "timestep")
    return ax


def _wiring(net: Network[Any] | Graph) -> Wiring:
    return Wiring(net, (), ()) if isinstance(net, Graph) else net.wiring


def _legend(ax: Axes, kinds: Collection[str]) -> None:
    from matplotlib.patches import Patch

    keys = [Patch(color=color, label=kind) for kind, color in COLORS.items() if kind in kinds]
    ax.legend(handles=keys, ncols=3, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))


def _node(ax: Axes, place: Point, node: Node) -> Any:
    if node.state:
        label = f"{plain(node.name)}\n{'x'.join(map(str, node.shape))}"
        box = {"boxstyle": "round,pad=0.45", "facecolor": "#edf2f7"}
    else:
        label = MERGE_SIGNS[node.merge] if isinstance(node.merge, str) else "f"
        box = {"boxstyle": "circle,pad=0.2", "facecolor": "white"}
    box["edgecolor"] = "#718096"
    return ax.text(*place, label, size=9, ha="center", va="center", bbox=box).get_bbox_patch()


def _arrow(ax: Axes, start: Point, end: Point, bend: float, **style: Any) -> None:
    """It bows to the left of its direction, by half of `bend` times its length."""
    from matplotlib.patches import FancyArrowPatch

    shape = {"arrowstyle": "-|>", "connectionstyle": f"arc3,rad={-bend}", "mutation_scale": 9}
    # After the text, whose boxes have no size until they are drawn.
    ax.add_artist(FancyArrowPatch(start, end, **{"zorder": 4, **shape, **style}))


def _clear_bend(start: Point, end: Point, least: float, obstacles: Collection[Point]) -> float:
    """The smallest bend, from `least` on, that keeps an arrow away from the other nodes."""

    def clearance(bend: float) -> float:
        path = [_along(start, end, bend, step / 40) for step in range(41)]
        return min([CLEARANCE, *(math.dist(a, b) for a in path for b in obstacles)])

    return max((least + step / 10 for step in range(10)), key=clearance)


def _inward(start: Point, end: Point) -> float:
    """The bend that bows a chord of a circle towards its centre, and clear of the nodes between."""
    turn = math.remainder(math.atan2(end[1], end[0]) - math.atan2(start[1], start[0]), math.tau)
    return math.copysign(0.8 * (1 - abs(turn) / math.pi) ** 2, turn)


def _along(start: Point, end: Point, bend: float, part: float) -> Point:
    (x0, y0), (x1, y1), bow = start, end, 2 * part * (1 - part) * bend
    return x0 + part * (x1 - x0) - bow * (y1 - y0), y0 + part * (y1 - y0) + bow * (x1 - x0)
