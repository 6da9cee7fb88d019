"""Direct Kolen-Pollack feedback (after Casnici et al., arXiv:2602.15571).

A learned matrix, Psi, brings each output's error straight to each hidden node.
"""

from __future__ import annotations

import math

from deepity.compiler.autodiff.gradients import gradient
from deepity.compiler.ir.node import tracing
from deepity.compiler.trace.batch import per_batch, per_sample, variable, zero_samples
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.graphs.wiring import Wiring
from deepity.layers.base import Parameter
from deepity.rules.pc.energy import NetworkEnergy
from deepity.rules.terms import leading_terms


def activity(wiring: Wiring, name: str, state: Tensor, keep_shape: bool = False) -> Tensor:
    """A state after the weightless layers that begin its first forward edge."""
    leaving = (e for e in wiring.edges.values() if e.source == name and not e.feedback)
    for _, layer in next((edge.layers for edge in leaving), ()):
        if layer.parameters(state.dims):
            break
        following = layer.forward(state)
        if keep_shape and following.dims != state.dims:
            break
        state = following
    return state


class DirectFeedback:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        ends = wiring.inputs + wiring.outputs
        self.hidden = [x for x in wiring.states if x not in ends and wiring.incoming[x]]
        self.names: dict[tuple[str, str], str] = {}
        self.parameters: dict[str, Parameter] = {}
        with tracing():
            for name in self.hidden:
                size = math.prod(
                    activity(wiring, name, zero_samples(wiring.nodes[name].shape)).dims
                )
                for output in wiring.outputs:
                    width = math.prod(wiring.nodes[output].shape)
                    self.names[name, output] = key = f"psi/{len(self.names)}"
                    self.parameters[key] = Parameter.weight((size, width), width, size)

    def weight_gradients(self, energy: NetworkEnergy, states: Tensors) -> Tensors:
        """The weights' gradients if each prediction's error were what Psi brings it."""
        errors, leading = self._output_errors(energy, states), leading_terms(energy.terms)
        errors |= gradient(
            lambda hidden: self._agreements(hidden, errors, self._matrices()),
            {name: states[name] for name in self.hidden},
        )

        def cost(weights: Tensors) -> list[Tensor]:
            drive, read = energy.with_weights(weights).drive, energy.reader(states)
            return [-error * drive(leading[name], read) for name, error in errors.items()]

        return {key: per_batch(x) for key, x in gradient(cost, energy.weights).items()}

    def psi_gradients(self, energy: NetworkEnergy, states: Tensors) -> Tensors:
        """-a^T e, averaged over the batch: the last layer's own gradient, for every Psi."""
        errors = self._output_errors(energy, states)
        sums = gradient(lambda psi: self._agreements(states, errors, psi), self._matrices())
        return {key: -per_batch(x) for key, x in sums.items()}

    def _matrices(self) -> Tensors:
        return {key: variable(key, p.shape) for key, p in self.parameters.items()}

    def _output_errors(self, energy: NetworkEnergy, states: Tensors) -> Tensors:
        terms = (leading_terms(energy.terms)[name] for name in self.wiring.outputs)
        slopes = {t.node: energy.slopes(t, *energy.compared(t, states))[1] for t in terms}
        return {name: -energy.weighted(x) for name, x in slopes.items()}

    def _agreements(self, states: Tensors, errors: Tensors, psi: Tensors) -> list[Tensor]:
        """a . (e Psi^T), whose gradients are both of this rule's signals."""
        return [
            per_sample(
                activity(self.wiring, name, states[name]).reshape(None, -1)
                * (errors[output].reshape(None, -1) @ psi[key].T)
            )
            for (name, output), key in self.names.items()
        ]
