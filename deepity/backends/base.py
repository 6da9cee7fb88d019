"""What every back end provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.ir.node import Node
from deepity.compiler.ir.program import Program
from deepity.compiler.passes.inlining import inlined
from deepity.compiler.passes.low_precision import is_wide
from deepity.compiler.passes.row_orders import RowOrders
from deepity.compiler.pipeline import optimized
from deepity.compiler.trace.tensor import Shape, from_matrix, to_matrix
from deepity.memory import memory_limit

type Array = Any  # an array of the back end's own library

# Runs a program. It takes "batch" and "steps", and each of the program's arguments: a number,
# a matrix, samples as (batch, n) or frames as (steps, batch, n), in NumPy's arrays or the back
# end's. Results are new arrays in the same forms; a scalar is anything that `float` accepts, so a
# device need not have finished it yet.
type Runner = Callable[[Mapping[str, Any]], dict[str, Array]]


class Backend(ABC):
    """A place where networks can run. One may serve many networks."""

    @abstractmethod
    def workspace(self, dtype: str) -> Workspace:
        """Memory for one network in "float32", "float64" or "mixed" precision."""


class Workspace(ABC):
    """One network's variables on a device, and the means to run programs on them."""

    # How many training steps `fit` may queue before it looks at their results.
    queue_depth = 1
    # Whether programs should mark the products that may round their operands.
    low_precision = False
    # Whether `runner` takes composite ops as they are.
    runs_composites = False
    # Whether runners take samples in float64 too, and convert them as they copy them.
    takes_float64 = False

    def __init__(self, dtype: str) -> None:
        self.dtype = np.dtype(np.float64 if dtype == "float64" else np.float32)
        self.shapes: dict[str, Shape] = {}
        self.row_orders: RowOrders = {}  # set before any variable is written

    def write(self, name: str, array: NDArray[Any]) -> None:
        """Create or overwrite a variable."""
        self._require_shape(name, array.shape)
        matrix = to_matrix(array.astype(self.dtype, copy=False))
        order = self.row_orders.get(array.shape)
        self.store(name, matrix[order.array[:, 0]] if order else matrix)
        self.shapes[name] = array.shape

    def read(self, name: str) -> NDArray[Any]:
        """A copy of a variable."""
        matrix, shape = self.fetch(name), self.shapes[name]
        if order := self.row_orders.get(shape):
            matrix = matrix[order.array[:, 0].argsort()]
        return from_matrix(matrix, shape).copy()

    def optimized(self, program: Program) -> Program:
        """A traced program, made to suit this workspace."""
        return optimized(program, self.row_orders, self.may_round if self.low_precision else None)

    def may_round(self, product: Node) -> bool:
        """Whether low precision would make this product quicker."""
        return is_wide(product)

    def compile(self, program: Program) -> Runner:
        """Call it while the program's trace is open."""
        for name, shape in program.variables.items():
            self._require_shape(name, shape)
            if name not in self.shapes:
                self.create(name, shape)
                self.shapes[name] = shape
        return self.runner(program if self.runs_composites else inlined(program))

    def create(self, name: str, shape: Shape) -> None:
        """Make a variable of zeros."""
        self.store(name, to_matrix(np.zeros(shape, self.dtype)))

    def _require_shape(self, name: str, shape: Shape) -> None:
        if self.shapes.get(name, shape) != shape:
            raise ValueError(f"{name!r} has shape {self.shapes[name]}, not {shape}.")

    def asarray(self, array: Array) -> Array:
        """A NumPy array, or one already on the device, as a runner takes it."""
        return np.asarray(array, dtype=self.dtype)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def on_device(self, values: Any) -> Array | None:
        """A user's array as a CuPy array, if both it and this workspace are on a GPU."""
        return None

    def resident(self, array: Array) -> Array:
        """Data that many calls will take samples from: on the GPU, if there is one with room."""
        return array

    def returning(self, like: Array) -> Callable[[Array], Array]:
        """What gives the user a result: as CuPy's if `like` is on the GPU, or else as NumPy's."""
        return self.to_numpy if self.on_device(like) is None else lambda result: result

    def free_memory(self) -> float:
        """The most bytes that could be allocated. A host can page, so all its memory counts."""
        return memory_limit()

    @abstractmethod
    def store(self, name: str, matrix: NDArray[Any]) -> None:
        """Copy a variable's matrix to the device. Existing runners must see the new values."""

    @abstractmethod
    def fetch(self, name: str) -> NDArray[Any]:
        """A variable's matrix on the host."""

    @abstractmethod
    def runner(self, program: Program) -> Runner:
        """Prepare a program whose variables all exist."""
