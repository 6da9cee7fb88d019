"""A feedback network's training step or run: in Deepity, and by hand for JAX and PyTorch alike.

The peers hoist the input's product, read out only where the output is wanted, and leave the way
back to their own automatic differentiation.
"""

from functools import partial
from itertools import islice

import numpy as np

from benchmarks import cases


def ours(case, place, **settings):
    import deepity as dp

    graph, top = dp.Graph(), len(case.shapes) - 1
    for node, shape in enumerate(case.shapes):
        graph.node(str(node), shape, activation=dp.TanH() if 0 < node < top else None)
    for link in case.links:
        linear = dp.Linear(*case.weight_shape(link)[::-1])
        graph.connect(
            str(link.source), str(link.target), linear, feedback=link.source > link.target
        )
    net = dp.FeedbackNet(graph, inputs="0", outputs=str(top), schedule=case.schedule, **settings)
    net.configure(learning_rate=cases.LEARNING_RATE, lmbda=cases.WEIGHT_DECAY)
    arrays = [array for layer in case.weights() for array in layer]
    net.load_state_dict(dict(zip(net.state_dict(), arrays, strict=True)))
    X, Y = map(place, case.data())
    if case.call == "run":
        return lambda: float(np.square(net.run(X, case.steps)).mean())
    return lambda: net.train_step(X, Y, case.steps)


def outputs_by_hand(case, library, weights, X):
    """A function for each timestep's output. Plain loops, since XLA is faster on them unrolled."""
    depth, is_tree = len(case.shapes) - 2, case.schedule == "tree"

    def product(link, x):
        return library.linear(None, x, *weights[2 * link : 2 * link + 2])

    first = product(0, X)
    new = [library.zeros((len(X), *shape)) for shape in case.shapes[1:-1]]
    for _ in range(case.steps):
        old, new = new, []
        if is_tree:
            yield partial(product, depth, old[-1])
        for layer in range(depth):
            drive = product(layer, (old if is_tree else new)[layer - 1]) if layer else first
            if layer + 1 < depth:
                drive = drive + product(depth + 1 + layer, old[layer + 1])
            new.append(library.activate(drive))
        if not is_tree:
            yield partial(product, depth, new[-1])


def prepare(case, library):
    rates = cases.LEARNING_RATE, cases.WEIGHT_DECAY

    def timesteps(weights, X):
        return islice(outputs_by_hand(case, library, weights, X), case.steps)

    def train_step(state, X, Y):
        output, back = library.vjp(lambda *weights: [*timesteps(weights, X)][-1](), *state[0])
        gradients = list(back((output - Y) / len(X)))
        return library.optimize(state, gradients, *rates), ((output - Y) ** 2).sum() / 2 / len(X)

    def run(state, X, Y):
        return state, [output() for output in timesteps(state[0], X)]

    call = library.compiled(run if case.call == "run" else train_step)
    weights = [x for w, b in case.weights() for x in (library.weight(w), library.array(b))]
    state = library.trainable(weights, *rates)
    X, Y = map(library.array, case.data())

    def once():
        nonlocal state
        state, result = call(state, X, Y)
        if case.call == "run":
            return float(np.square([library.to_numpy(y) for y in result]).mean())
        return float(result)

    return once
