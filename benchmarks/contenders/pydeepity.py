"""pydeepity, through its fastest call. It too imports as `deepity`."""

from itertools import pairwise

import deepity as peer
from benchmarks.cases import INFERENCE_RATE, LEARNING_RATE, WEIGHT_DECAY

ACTIVATIONS = {"tanh": peer.TanH, "sigmoid": peer.Sigmoid, "relu": peer.ReLU}


def prepare(case):
    first, *rest = (peer.Linear(m, n) for m, n in pairwise(case.widths))
    # An activation here acts on the input of the Linear before it.
    layers = [first, *(x for linear in rest for x in (linear, ACTIVATIONS[case.activation]()))]
    net = peer.SimplePCN(*layers, batch_size=case.batch)
    net.configure(LEARNING_RATE, INFERENCE_RATE, WEIGHT_DECAY, "ADAMW", seed=0)
    for layer, (weight, bias) in zip(net.layers, case.weights(), strict=False):
        layer.set_weights(weight)
        layer.set_biases(bias)
    X, Y = (array.ravel() for array in case.data())

    def step():
        return net.train_step_with_projection(X, Y, case.steps) / case.batch

    # It reports the energy after its update, so the first step, which is checked, makes none.
    net.set_learning_rate(0.0)
    step.after_first = lambda: net.set_learning_rate(LEARNING_RATE)
    return step
