"""PCX: a jitted step whose settling is a `scan`."""

import jax
import jax.numpy as jnp
import optax
import pcx.functional as pxf
import pcx.nn as pxnn
import pcx.predictive_coding as pxc
import pcx.utils as pxu

from benchmarks.cases import LEARNING_RATE, WEIGHT_DECAY

ACTIVATIONS = {"tanh": jnp.tanh, "sigmoid": jax.nn.sigmoid, "relu": jax.nn.relu}
PER_SAMPLE = pxu.M(pxc.VodeParam | pxc.VodeParam.Cache).to((None, 0))


class Stack(pxc.EnergyModule):
    def __init__(self, case):
        super().__init__()
        self.layers = [pxnn.Linear(*weight.shape[::-1]) for weight, _ in case.weights()]
        for layer, (weight, bias) in zip(self.layers, case.weights(), strict=True):
            layer.nn.weight.set(jnp.asarray(weight))
            layer.nn.bias.set(jnp.asarray(bias))
        self.vodes = [pxc.Vode() for _ in self.layers]
        self.vodes[-1].h.frozen = True


def prepare(case):
    activation = ACTIVATIONS[case.activation]

    def run(x, model):
        for index, (layer, vode) in enumerate(zip(model.layers, model.vodes, strict=True)):
            x = vode(layer(activation(x) if index else x))

    @pxf.vmap(PER_SAMPLE, in_axes=(0, 0), out_axes=0)
    def start(x, y, *, model):
        run(x, model)
        model.vodes[-1].set("h", y)
        return y

    @pxf.vmap(PER_SAMPLE, in_axes=(0,), out_axes=None, axis_name="batch")
    def energy(x, *, model):
        run(x, model)
        return jax.lax.psum(model.energy(), "batch")

    def descend(mask, x, model, optimizer, scale=None):
        with pxu.step(model, clear_params=pxc.VodeParam.Cache):
            value, slopes = pxf.value_and_grad(mask.to([False, True]))(energy)(x, model=model)
        optimizer.step(model, slopes["model"], scale_by=scale)
        return value

    def settle(_, x, *, model, mover):
        descend(pxu.M_hasnot(pxc.VodeParam, frozen=True), x, model, mover)
        return x, None

    @pxf.jit()
    def train(x, y, *, model, mover, learner):
        with pxu.step(model, (pxc.STATUS.INIT, None), clear_params=pxc.VodeParam.Cache):
            start(x, y, model=model)
        mover.init(pxu.M_hasnot(pxc.VodeParam, frozen=True)(model))
        pxf.scan(settle, xs=jnp.arange(case.steps))(x, model=model, mover=mover)
        mover.clear()
        return descend(pxu.M(pxnn.LayerParam), x, model, learner, 1 / len(x)) / len(x)

    model, (X, Y) = Stack(case), map(jnp.asarray, case.data())
    mover = pxu.Optim(lambda: optax.sgd(case.inference_rate))
    learner = pxu.Optim(
        lambda: optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY), pxu.M(pxnn.LayerParam)(model)
    )
    with pxu.step(model, (pxc.STATUS.INIT, None), clear_params=pxc.VodeParam.Cache):
        start(X, Y, model=model)
    return lambda: float(train(X, Y, model=model, mover=mover, learner=learner))
