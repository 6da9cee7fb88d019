"""What the pictures share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORWARD, FEEDBACK, LATERAL, FAINT = "#2b6cb0", "#dd6b20", "#38a169", "#cbd5e0"


def new_axes(width: float, height: float, columns: int = 1) -> Any:
    """Sizes are in inches."""
    import matplotlib.pyplot as plt

    size = min(width, 16), min(height, 16)
    return plt.subplots(1, columns, figsize=size, layout="constrained")[1]


def plain(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")


def count_along_x(ax: Axes, label: str) -> None:
    from matplotlib.ticker import MaxNLocator

    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set_xlabel(label)
    ax.spines[["top", "right"]].set_visible(False)
