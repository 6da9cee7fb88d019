"""Recorded activity, with its axes named."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from deepity.graphs.wiring import Wiring
from deepity.runtime.samples import real_array

if TYPE_CHECKING:
    import xarray as xr

AXES = {1: ("unit",), 3: ("channel", "row", "column")}


def dataset(wiring: Wiring, sites: Mapping[str, str], frames: Mapping[str, Any]) -> xr.Dataset:
    """Every variable has "step" and "sample". Its other axes are its own, such as "h_unit"; an edge
    shares those of the node that it leads to, where it has that shape."""
    import xarray as xr

    variables = {}
    for key, values in frames.items():
        name = sites[key]
        shape, array, edge = wiring.shapes[name], real_array(name, values), wiring.edges.get(name)
        owner = edge.target if edge and wiring.shapes[edge.target] == shape else name
        own = AXES.get(len(shape), [f"axis{index}" for index in range(len(shape))])
        leading = ("step", "sample")[: array.ndim - len(shape)]
        variables[key] = ((*leading, *(f"{owner}_{axis}" for axis in own)), array)
    return xr.Dataset(variables, {"step": range(len(array))})
