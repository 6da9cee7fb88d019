"""Backpropagation through time: a loop's step, differentiated and run backwards over its records.

Each weight's gradient is one sum over all the frames, after both loops, and whatever the forward
loop hoisted is differentiated once. Only statistics of the batch make either loop mix samples.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from deepity.compiler.autodiff.gradients import backward, placeholder
from deepity.compiler.ir.node import Frame, Kind, Node, Step, walk
from deepity.compiler.trace import algebra, ops
from deepity.compiler.trace.loops import Scan
from deepity.compiler.trace.tensor import Tensor


def through_time[K: Hashable](
    loop: Scan, following: Mapping[Node, Node], loss: Tensor, unknowns: Mapping[K, Tensor]
) -> dict[K, Tensor]:
    """The gradient in each unknown of `loss`, summed over samples and over the steps of `loop`.

    `following` gives each carry its next value. Call this before
    closing the loop, which then records what the way back needs. The gradient in one of the
    loop's frames comes back as frames.
    """
    body = _feeding(loss.node, loop, following)
    following = {carry: following[carry] for carry in body if carry in following}
    used = [*(x for node in body for x in node.args), *following.values()]
    hoisted = _depending_on(unknowns, [x for x in used if x.loop is not loop])

    # One step's gradient, given the gradient in each value that it hands to the next.
    later = {carry: placeholder(Tensor(carry)) for carry in following}
    seeds = [(Tensor(x), later[carry]) for carry, x in following.items()]
    fed = [x.node for x in unknowns.values() if isinstance(x.node, Frame)]
    slopes = backward([(loss, 1.0), *seeds], {x: Tensor(x) for x in (*following, *hoisted, *fed)})
    each_step = {x: slopes.pop(x) for x in fed}

    back = Scan(reverse=True)
    # A sum over the batch can wait for the last step only if no factor of it changes on the way.
    changing = {x for x in body if x.type.kind == Kind.SHARED}
    stepwise = [x for x, g in slopes.items() if g.batched or changing.intersection(_shared(g))]
    carried = back.carry({x: ops.zeros_like(Tensor(x)) for x in stepwise})
    reversal = _Reversal(loop, back, body, {later[x].node: carried[x].node for x in following})
    totals = {x: reversal.over_all_steps(slopes[x]) for x in slopes if x not in carried}
    earlier = {x: reversal.at_this_step(slopes[x]) for x in stepwise}
    recorded: dict[Node, Node] = {
        x: back.record(reversal.at_this_step(g)).node for x, g in each_step.items()
    }
    totals |= back.close(
        {x: slope if x in following else carried[x] + slope for x, slope in earlier.items()}
    )
    found = backward(
        [(Tensor(loop.traced.initial.get(x, x)), g) for x, g in totals.items()], unknowns
    )
    return {
        key: Tensor(recorded[x.node], x.dims) if x.node in recorded else found[key]
        for key, x in unknowns.items()
    }


def _feeding(loss: Node, loop: Scan, following: Mapping[Node, Node]) -> list[Node]:
    """The loop's values that the loss depends on, within a step or through its carries."""
    found: dict[Node, None] = {}
    roots = [loss]
    while roots:
        new = walk(roots, lambda node: node.loop is loop and node not in found)
        found.update(dict.fromkeys(new))
        roots = [following[node] for node in new if node in following]
    return list(found)


def _depending_on[K: Hashable](unknowns: Mapping[K, Tensor], nodes: list[Node]) -> list[Node]:
    reached = {x.node for x in unknowns.values()}
    for node in walk(nodes):
        if not reached.isdisjoint(node.args):
            reached.add(node)
    return [node for node in nodes if node in reached]


def _shared(x: Tensor) -> list[Node]:
    return walk([x.node], lambda node: node.type.kind == Kind.SHARED)


class _Reversal:
    """Moves expressions in one loop's values into a later loop that runs the other way."""

    def __init__(self, loop: Scan, back: Scan, body: list[Node], known: dict[Node, Node]) -> None:
        self.loop, self.back = loop, back
        # Records hold samples, so statistics of the batch are computed again.
        self.computed = {x for x in body if x.type.kind != Kind.SHARED}
        self.moved = known

    def at_this_step(self, x: Tensor) -> Tensor:
        for node in walk([x.node], lambda n: n not in self.moved and n not in self.computed):
            self.moved[node] = algebra.rebuild(node, tuple(map(self._value, node.args)))
        return Tensor(self._value(x.node), x.dims)

    def over_all_steps(self, total: Tensor) -> Tensor:
        """`total`, which adds up sums over the batch, with each taken over the frames too."""
        sunk = {
            node: algebra.rebuild(node, tuple(map(self._frames, node.args)))
            for node in _shared(total)
            if node.op.sums_over_batch
        }
        return Tensor(algebra.substitute([total.node], sunk)[total.node], total.dims)

    def _value(self, node: Node) -> Node:
        if isinstance(node, Step):
            return self.back.step.node
        if node in self.computed:
            return self.back.frame(self.loop.record(Tensor(node))).node
        return self.moved[node]

    def _frames(self, node: Node) -> Node:
        return self.back.record(self.at_this_step(Tensor(node))).node
