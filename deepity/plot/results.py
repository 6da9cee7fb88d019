"""What networks give: responses, energies, training histories and images."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from deepity.errors import one_of, shape_of, whole_number
from deepity.plot.style import FORWARD, count_along_x, new_axes, plain
from deepity.runtime.samples import real_array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from deepity.analysis.response import Response
    from deepity.runtime.settled import Settled


def flow(
    response: Response,
    ax: Axes | None = None,
    limits: tuple[float, float] | None = None,
    colorbar: bool = True,
) -> Axes:
    """A `response` as a map of states by timesteps. A cell is blank where nothing has changed.

    Colours run on a log scale between `limits`: by default, the least and the greatest change.
    """
    from matplotlib.colors import LogNorm

    changes = np.ma.masked_equal(list(response.changes.values()), 0)
    states, times = changes.shape
    ax = ax or new_axes(0.25 * times + 2.6, 0.25 * states + 1.2)
    cells = ax.pcolormesh(
        np.arange(times + 1) - 0.5,
        np.arange(states + 1) - 0.5,
        changes,
        norm=LogNorm(*limits or (min(changes.min(), 0.1), max(changes.max(), 1))),
        edgecolors="white",
        linewidth=0.5 if times < 60 else 0,
    )
    if colorbar:
        ax.figure.colorbar(cells, ax=ax, label="change / disturbance")
    ax.set_yticks(range(states), [*map(plain, response.changes)])
    ax.set_title(plain(f"disturbing {response.source}"))
    count_along_x(ax, "timestep")
    return ax


def activity(
    recorded: Any,
    sample: int | None = None,
    units: int = 20,
    ax: Axes | Sequence[Axes] | None = None,
) -> Any:
    """What `run` or `record` gave, over time, with each node or edge in one of a row of axes.

    Each of the first `units` units, or channels, has a line: its mean over the samples, or its
    value in one `sample`. Where there are more, a dark line is the mean of them all.
    """
    is_named = isinstance(recorded, Mapping)
    courses = recorded if is_named else {getattr(recorded, "name", None) or "": recorded}
    axes = _row_of_axes(list(courses), ax, "nodes=")
    for each, (name, values) in zip(np.ravel(np.asarray(axes)), courses.items(), strict=True):
        frames = real_array(str(name), values)
        if frames.ndim < 2:
            raise ValueError(f"Activity must be (steps, batch, ...), not {frames.shape}.")
        has_samples = "sample" in values.dims if hasattr(values, "dims") else frames.ndim in (3, 5)
        if has_samples:
            frames = frames.mean(1) if sample is None else frames[:, sample]
        lines = frames.mean(tuple(range(2, frames.ndim)))
        is_crowd = lines.shape[1] > whole_number("units", units)
        each.plot(
            lines[:, :units], linewidth=0.8 if is_crowd else 1.3, alpha=0.6 if is_crowd else 1
        )
        if is_crowd:
            each.plot(lines.mean(1), color="#1a202c", linewidth=2)
        each.set_title(plain(str(name)))
        count_along_x(each, "timestep")
    return axes


def energy(settled: Settled, ax: Axes | None = None) -> Axes:
    """Each layer's mean energy at each step of `settle(..., record=True)`."""
    from matplotlib import colormaps

    if not settled.energy_history:
        raise ValueError("These states were not recorded. Call settle with record=True.")
    ax = ax or new_axes(5.5, 3.2)
    curves = {key: real_array("energy", x).mean(1) for key, x in settled.energy_history.items()}
    colors = colormaps["viridis"](np.linspace(0, 0.85, len(curves)))
    lines = [ax.plot(y, color=color)[0] for y, color in zip(curves.values(), colors, strict=True)]
    every = np.concatenate(list(curves.values()))
    if every.min() >= 0 and every.max() > 0:
        ax.set_yscale("log", nonpositive="mask")
    names = [key if isinstance(key, str) else "{} ({})".format(*key) for key in curves]
    ax.legend(lines, map(plain, names), frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    ax.set_ylabel("energy")
    count_along_x(ax, "settling step")
    return ax


def history(
    history: Mapping[str, Sequence[float]],
    metrics: str | Sequence[str] | None = None,
    ax: Axes | Sequence[Axes] | None = None,
) -> Any:
    """`fit`'s curves, one in each of a row of axes: by default, the energy and the validation's."""
    if metrics is None:
        metrics = [name for name in history if name not in ("learning_rate", "seconds")]
    names = [metrics] if isinstance(metrics, str) else metrics
    curves = {one_of("metric", name, history): history[name] for name in names}
    axes = _row_of_axes(list(curves), ax, "metrics=")
    for each, (name, values) in zip(np.ravel(np.asarray(axes)), curves.items(), strict=True):
        each.plot(range(1, len(values) + 1), values, color=FORWARD, marker=".")
        each.set_title(plain(name))
        count_along_x(each, "epoch")
    return axes


def images(
    images: Any,
    columns: int | None = None,
    shape: Sequence[int] | None = None,
    limits: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A grid of images, each (height, width) or (1 or 3 channels, height, width).

    Flat rows take `shape`, or are square. `limits` are the values for black and white; by default,
    the least and the greatest. NaN, such as a hidden pixel, is drawn in pale blue.
    """
    tiles = _as_images(real_array("images", images).astype(float), shape)
    count, _, height, width = tiles.shape
    columns = min(count, 10) if columns is None else whole_number("columns", columns)
    rows = math.ceil(count / columns)
    known = tiles[np.isfinite(tiles)]
    low, high = limits or ((known.min(), known.max()) if known.size else (0, 1))
    tiles = np.clip((tiles - low) / ((high - low) or 1), 0, 1)
    tiles = np.where(np.isnan(tiles), np.reshape([0.6, 0.75, 0.9], (3, 1, 1)), tiles)
    margins = (0, rows * columns - count), (0, 0), (1, 1), (1, 1)
    grid = np.pad(tiles, margins, constant_values=1).reshape(rows, columns, 3, height + 2, -1)
    ax = ax or new_axes(0.6 * columns, 0.6 * rows * height / width)
    ax.imshow(grid.transpose(0, 3, 1, 4, 2).reshape(rows * (height + 2), -1, 3))
    ax.set_axis_off()
    return ax


def _row_of_axes(names: list[str], given: Any, chooser: str) -> Any:
    axes = new_axes(3 * len(names), 2.6, len(names)) if given is None else given
    if np.size(np.asarray(axes)) != len(names):
        raise ValueError(f"Give one axes for each of {names}, or choose with {chooser}.")
    return axes


def _as_images(array: Any, shape: Sequence[int] | None) -> Any:
    """(count, channels, height, width)."""
    given = array.shape
    if shape is not None:
        array = array.reshape(len(array), *shape_of("shape", shape))
    elif array.ndim == 2 and (side := math.isqrt(given[1])) ** 2 == given[1]:
        array = array.reshape(len(array), side, side)
    array = array[:, None] if array.ndim == 3 else array
    if array.ndim != 4 or array.shape[1] not in (1, 3) or not array.size:
        raise ValueError(
            f"Images must be (count, height, width) or (count, 1 or 3, height, width), not {given}."
            " For flat rows that are not square, give shape=."
        )
    return array
