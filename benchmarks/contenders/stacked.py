"""The augmented Lagrangian on a residual muPC network, once for JAX and PyTorch alike.

The hidden layers are equally wide, so a step takes them all in one batched product each way.
"""

import numpy as np

from benchmarks import cases

RATES = cases.LEARNING_RATE, cases.WEIGHT_DECAY


def prepare(case, lib):
    inputs, width = case.widths[:2]
    scales = inputs**-0.5, (width * (len(case.widths) - 1)) ** -0.5, 1 / width

    def train_step(state, X, Y):
        bottom, middle, top = (w * scale for w, scale in zip(state[0][::2], scales, strict=True))
        bottom_bias, biases, top_bias = state[0][1::2]
        biases, first = biases.reshape(-1, 1, width), X @ bottom + bottom_bias

        def errors(z):
            a = lib.activate(z)
            predictions = lib.join([first[None], z[:-1] + a[:-1] @ middle + biases])
            return a, z - predictions, Y - (a[-1] @ top + top_bias)

        def step(_, moving):
            z, multipliers = moving
            a, hidden, output = errors(z)
            multipliers = multipliers + hidden  # which is zero at the first step
            forces = hidden + multipliers
            pulls = lib.join([forces[1:] @ middle.mT, (output @ top.T)[None]])
            skips = lib.join([forces[1:] - forces[:-1], -forces[-1:]])
            descent = lib.activate_back(z, a, pulls) + skips
            return lib.add_scaled(z, descent, case.inference_rate), multipliers

        z = [first]
        for weight, bias in zip(middle, biases, strict=True):
            z.append(z[-1] + lib.activate(z[-1]) @ weight + bias)
        z = lib.join([x[None] for x in z])
        z, multipliers = lib.repeat(case.steps, step, (z, z * 0))

        a, hidden, output = errors(z)
        forces, gradients = hidden + multipliers, []
        links = (X, forces[0]), (a[:-1], forces[1:]), (a[-1], output)
        for (x, force), scale in zip(links, scales, strict=True):
            gradients += [x.mT @ force * (scale / -len(X)), force.sum(-2).reshape(-1) / -len(X)]
        energy = ((hidden * hidden).sum() + (output * output).sum()) / 2 / len(X)
        return lib.optimize(state, gradients, *RATES), energy

    bottom, *middle, top = ((w.T, b) for w, b in case.weights())
    weights, biases = zip(*middle, strict=True)
    arrays = *bottom, np.stack(weights), np.concatenate(biases), *top
    state = lib.trainable([lib.array(np.ascontiguousarray(x)) for x in arrays], *RATES)
    call, (X, Y) = lib.compiled(train_step), map(lib.array, case.data())

    def once():
        nonlocal state
        state, energy = call(state, X, Y)
        return float(energy)

    return once
