"""Functions for writing layers, energies and optimisers. They are named as in the array API."""

from typing import TYPE_CHECKING

from deepity.compiler.trace.ops import PUBLIC

if TYPE_CHECKING:
    from deepity.compiler.trace.ops import *  # noqa: F403
else:
    __all__ = sorted(PUBLIC)
    globals().update(PUBLIC)
