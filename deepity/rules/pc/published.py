"""The rules that come with Deepity. docs/rules.md has their equations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from deepity.compiler.trace import ops
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.errors import one_of, real_number, whole_number
from deepity.rules.pc.rule import Rule

if TYPE_CHECKING:
    from deepity.rules.pc.view import View


@dataclass(frozen=True)
class PredictiveCoding(Rule):
    """The states settle down the energy, and the weights then take a step down it."""

    takes = (*Rule.takes, "feedback='direct'", "nudge", "use_ipc", "use_epc")


@dataclass(frozen=True)
class Backprop(Rule):
    """The control: the gradient of the energy after the forward pass, through that pass."""

    needs_forward_graph, takes = True, ("inference_rate",)

    def learn(self, net: View) -> Tensors:
        return net.backpropagated()


@dataclass(frozen=True)
class AugmentedLagrangian(Rule):
    """Each hidden error has a multiplier that sums it (Seely and Gould, arXiv:2605.31022)."""

    rho: float = 1.0
    alpha: float = 1.0
    descends, converges, highest_rate = False, False, 1.0

    def __post_init__(self) -> None:
        real_number("rho", self.rho, least=1e-12)
        real_number("alpha", self.alpha)

    @property
    def stiffness(self) -> float:
        return max(1, (2 * self.rho + self.alpha) / 3, self.rho)

    def steps(self, hops: int) -> int:
        return 3 * (hops + 1)  # an error crosses a little under half a layer in each

    def start(self, net: View) -> dict[Any, Tensor]:
        return {name: ops.zeros_like(net.states[name]) for name in net.hidden}

    def observe(self, net: View) -> None:
        for name in net.hidden:
            error = net.errors[name]
            net.memory[name] += self.alpha * (net.step_like(error) > 0) * error

    def energy(self, net: View, node: Any, energy: Tensor, error: Tensor) -> Tensor:
        return self.rho * energy + net.memory[node] * error if node in net.memory else energy


@dataclass(frozen=True)
class ForwardUpdate(Rule):
    """Each layer learns its state's change, from its input in the forward pass (Qi et al.,
    arXiv:2506.23800)."""

    needs_forward_graph = True
    takes = tuple(x for x in Rule.takes if x != "init")

    def learn(self, net: View) -> Tensors:
        return net.gradients_from(self._changes(net.settle()))

    def _changes(self, net: View) -> dict[Any, Tensor]:
        changes: dict[Any, Tensor] = {
            name: net.states[name] - net.forward[name] for name in net.hidden
        }
        return {**net.at(net.forward).deltas, **changes}


@dataclass(frozen=True)
class FixedPrediction(ForwardUpdate):
    """Predictions and slopes stay those of the forward pass (Millidge et al., 2020)."""

    descends, rate = False, 1.0
    takes = ("feedback='random'", "solver", "use_momentum", "inference_rate")

    def steps(self, hops: int) -> int:
        return hops

    def pulls(self, net: View, nodes: list[str]) -> Tensors:
        net.require_plain_hidden_states()
        return net.at(net.forward).pulls_from(self._changes(net), nodes)


@dataclass(frozen=True)
class ZIL(ForwardUpdate):
    """Each state moves once, as the output's error reaches it (Song et al., 2020)."""

    descends, converges, rate, takes = False, False, 1.0, ("feedback='random'",)

    def steps(self, hops: int) -> int:
        return hops

    def pulls(self, net: View, nodes: list[str]) -> Tensors:
        net.require_plain_hidden_states()
        hops = net.hops
        pulls = net.pulls_on(nodes)
        return {x: (net.step_like(pull) == hops[x] - 1) * pull for x, pull in pulls.items()}

    def learn(self, net: View) -> Tensors:
        hops = net.hops
        for node, sources in net.sources.items():
            moving = set(sources).intersection(net.hidden)
            if any(hops[x] != hops[node] + 1 for x in moving) or (net.is_chain and len(moving) > 1):
                raise ValueError(
                    f"rule='z_il' needs the error to reach all that {node!r} reads at one moment. "
                    "Make the paths to the output equally long and use the tree schedule, or use "
                    "rule='fixed_prediction'."
                )
        return super().learn(net)


@dataclass(frozen=True)
class EquilibriumPropagation(Rule):
    """The outputs are free, and `beta` times the loss is added to the energy (Scellier and Bengio,
    2017). `phases` is "centred", "one_sided" or "random_sign"."""

    beta: float = 0.1
    phases: str = "centred"

    def __post_init__(self) -> None:
        real_number("The size of beta", abs(self.beta), least=1e-12)
        one_of("value for phases", self.phases, ("centred", "one_sided", "random_sign"))

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return self.phases == "random_sign"

    def learn(self, net: View) -> Tensors:
        free = net.released()
        beta = self.beta * (1 - 2 * (net.normal() < 0)) if self.is_random else self.beta
        other = -beta if self.phases == "centred" else 0.0
        before = free.settle(nudge=other) if self.phases == "centred" else free
        after = free.settle(nudge=beta)
        net.report(free.loss())
        low, high = (x.gradients(1 / (beta - other)) for x in (before, after))
        return {key: high[key] - low[key] for key in high}


@dataclass(frozen=True)
class MonteCarlo(Rule):
    """The gradients are averaged over the `last` noisy steps (Oliviers et al., 2024)."""

    last: int = 10
    converges = False

    def __post_init__(self) -> None:
        whole_number("last", self.last)

    def start(self, net: View) -> dict[Any, Tensor]:
        return {key: ops.zeros_like(weight) for key, weight in net.weights.items()}

    def observe(self, net: View) -> None:
        # These are the states that the step before left.
        counts = (net.step > net.steps - self.last) & (net.step > 0)
        for key, gradient in net.gradients(counts).items():
            net.memory[key] += gradient

    def learn(self, net: View) -> Tensors:
        settled, count = net.settle(), ops.clip(net.steps, 1, self.last)
        return {key: (x + settled.memory[key]) / count for key, x in settled.gradients().items()}


@dataclass(frozen=True)
class Hybrid(Rule):
    """A prediction of weight 0 is an encoder. It gives the states their start, has no say in their
    settling, and learns to predict where they end (Tschantz et al., 2023)."""

    def learn(self, net: View) -> Tensors:
        if not net.encoders:
            raise ValueError("rule='hybrid' needs an encoder: forward edges with weight=0.")
        settled = net.settle()
        encoded = {key: settled.errors[key] for key in net.encoders}
        return settled.gradients_from({**settled.deltas, **encoded})


NAMED: dict[str, type[Rule]] = {
    "pc": PredictiveCoding,
    "backprop": Backprop,
    "alm": AugmentedLagrangian,
    "fixed_prediction": FixedPrediction,
    "z_il": ZIL,
    "forward_update": ForwardUpdate,
    "ep": EquilibriumPropagation,
    "monte_carlo": MonteCarlo,
    "hybrid": Hybrid,
}


def as_rule(rule: str | Rule) -> Rule:
    return rule if isinstance(rule, Rule) else NAMED[one_of("rule", rule, NAMED)]()
