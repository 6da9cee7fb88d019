"""Running traced functions directly on a back end."""

import numpy as np

from deepity.compiler.autodiff.gradients import backward
from deepity.compiler.ir.node import tracing
from deepity.compiler.trace.batch import samples, variable
from deepity.compiler.trace.programs import program_of
from deepity.compiler.trace.tensor import from_matrix


def evaluate(backend, function, batched, shared=(), dtype="float64", steps=0):
    """`function(*batched, *shared)` gives a dict of tensors; this gives them as arrays."""
    workspace = backend.workspace(dtype)
    for index, array in enumerate(shared):
        workspace.write(f"w{index}", np.asarray(array))
    with tracing():
        inputs = [samples(f"x{i}", x.shape[1:]) for i, x in enumerate(batched)]
        inputs += [variable(f"w{i}", np.shape(w)) for i, w in enumerate(shared)]
        outputs = function(*inputs)
        run = workspace.compile(workspace.optimized(program_of(outputs)))
    arguments = {f"x{i}": workspace.asarray(x.reshape(len(x), -1)) for i, x in enumerate(batched)}
    results = run(arguments | {"batch": len(batched[0]), "steps": steps})
    arrays = {name: workspace.to_numpy(x) for name, x in results.items()}
    return {
        name: arrays[name].reshape(*arrays[name].shape[:-1], *x.dims)
        if x.batched
        else from_matrix(arrays[name], x.dims)
        for name, x in outputs.items()
    }


def with_gradients(function):
    """The value, and the gradient of sum(sin(value)) in each input."""
    from deepity import ops

    def traced(*inputs):
        y = function(*inputs)
        return {"y": y} | backward([(ops.sin(y), 1.0)], {f"d{i}": x for i, x in enumerate(inputs)})

    return traced
