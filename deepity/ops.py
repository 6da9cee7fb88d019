"""Functions for writing layers, energies and optimisers. They are named as in the array API."""

from typing import TYPE_CHECKING

from deepity.compiler.trace.context import is_training as is_training
from deepity.compiler.trace.context import normal as normal
from deepity.compiler.trace.context import uniform as uniform
from deepity.compiler.trace.ops import PUBLIC

if TYPE_CHECKING:
    from deepity.compiler.trace.ops import *  # noqa: F403
else:
    __all__ = sorted([*PUBLIC, "is_training", "normal", "uniform"])
    globals().update(PUBLIC)
