"""Rules: what is settled in training, and what the weights learn from it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from deepity.compiler.trace.tensor import Shape, Tensor, Tensors
from deepity.graphs.graph import Graph

if TYPE_CHECKING:
    from deepity.rules.pc.view import View


class Rule:
    """Subclass this for a new learning rule. Each method is traced, and its default is plain PC's.

    >>> from deepity import ops
    >>> class SignedErrors(Rule):
    ...     def learn(self, net):
    ...         settled = net.settle()
    ...         return settled.gradients_from({k: ops.sign(e) for k, e in settled.deltas.items()})
    """

    descends: ClassVar[bool] = True  # False if the energy may rise although settling is stable
    converges: ClassVar[bool] = True  # False if a tolerance might never be met
    needs_forward_graph: ClassVar[bool] = False  # True refuses feedback edges and delays
    is_random: ClassVar[bool] = False  # True if it calls `normal`
    # The options that shape settling which it can take. Any other is refused by name.
    takes: ClassVar[tuple[str, ...]] = (
        *("init", "feedback='random'", "precision", "precision_rate", "noise"),
        *("solver", "use_momentum", "inference_rate", "prox"),
    )
    rate: ClassVar[float | None] = None  # a default, where the curvature has no bearing on it
    highest_rate: ClassVar[float] = 0.1  # of the automatic rate

    @property
    def stiffness(self) -> float:
        """The automatic rate is 1 / (curvature x this)."""
        return 1.0

    def steps(self, hops: int) -> int | None:
        """A default, where the output's error has to cross this many states."""
        return None

    def variables(self, graph: Graph) -> dict[str, Shape]:
        """The shapes of the arrays in `net.kept`, which start at zero and last between batches."""
        return {}

    def learn(self, net: View) -> Tensors:
        """The weights' gradients, by key. `net` has the states as they start."""
        return net.settle().gradients()

    # Within `net.settle`

    def start(self, net: View) -> dict[Any, Tensor]:
        """`net.memory` before the first step. It passes from each step to the next."""
        return {}

    def observe(self, net: View) -> None:
        """Called before each step, to update `net.memory`."""

    def energy(self, net: View, node: Any, energy: Tensor, error: Tensor) -> Tensor:
        """The energy of each element of one prediction, given what it would be."""
        return energy

    def pulls(self, net: View, nodes: list[str]) -> Tensors:
        """What moves these states."""
        return net.pulls_on(nodes)
