"""Deepity, through the calls that users make."""

import numpy as np

import deepity as dp
from benchmarks import cases, layered_cases, processor
from benchmarks.contenders import through_time

processor.hold_deepity()

ACTIVATIONS = {"tanh": dp.TanH(), "sigmoid": dp.Sigmoid(), "relu": dp.ReLU()}
RULES = {
    "pc": {},
    "backprop": {"rule": "backprop"},
    "cross_entropy": {"use_cross_entropy": True},
    "momentum": {"use_momentum": True, "momentum_beta": cases.MOMENTUM},
    "random": {"feedback": "random"},
    "direct": {"feedback": "direct", "feedback_rate": cases.FEEDBACK_RATE},
    "precision": {"precision_rate": cases.PRECISION_RATE},
    "ipc": {"use_ipc": True},
    "epc": {"use_epc": True},
    "nudge": {"nudge": cases.NUDGE},
    "mupc": {"use_mu_pc_scaling": True, "use_residual_connections": True},
    "noise": {"noise": cases.NOISE},
    "alm": {"rule": "alm", "use_mu_pc_scaling": True, "use_residual_connections": True},
}
SOLVERS = {
    "gradient": "gradient",
    "nesterov": dp.NesterovSolver(cases.MOMENTUM),
    "adam": dp.AdamSolver(eps=cases.SOLVER_EPS),
}


def network(case, **settings):
    graph = dp.Graph()
    for node, shape in enumerate(case.shapes):
        last = case.activation_last and 0 < node < len(case.shapes) - 1
        graph.node(str(node), shape, activation=ACTIVATIONS[case.activation] if last else None)
    for link in case.links:
        layers = [ACTIVATIONS[case.activation]] if link.source and not case.activation_last else []
        if link.conv:
            channels, kernel, stride = link.conv
            layers += [
                dp.Convolution(channels, kernel, kernel, stride, stride, *[link.conv.padding] * 2)
            ]
        else:
            layers += [dp.Flatten()] if len(case.shapes[link.source]) > 1 else []
            layers += [dp.Linear(*case.weight_shape(link)[::-1])]
        graph.connect(
            str(link.source), str(link.target), *layers, feedback=link.source > link.target
        )
    ends = {"inputs": "0", "outputs": str(len(case.shapes) - 1)}
    net = dp.PCN(graph, schedule=case.schedule, batch_size=case.batch, **ends, **settings)
    rates = {"learning_rate": cases.LEARNING_RATE, "inference_rate": case.inference_rate}
    net.configure(lmbda=cases.WEIGHT_DECAY, seed=0, **rates, **RULES[case.rule])
    arrays = [array for layer in case.weights() for array in layer]
    net.load_state_dict(dict(zip(net.state_dict(), arrays, strict=True)))
    return net


def layered_network(case, **settings):
    options = {"learning_rate": cases.LEARNING_RATE, "lmbda": cases.WEIGHT_DECAY, "seed": 0}
    if case.rule == "through_time":
        net = dp.FeedbackChain(case.layers(), input_shape=case.shape, **settings)
        return net.configure(**options)
    layers, ends = case.layers(), {"inputs": "input", "outputs": "output"}
    settings |= ends if isinstance(layers, dp.Graph) else {"input_shape": case.shape}
    return dp.PCN(layers, batch_size=case.batch, **settings).configure(
        rule=case.rule,
        solver=SOLVERS[case.solver],
        inference_rate=case.inference_rate,
        use_cross_entropy=case.reads_tokens,
        **options,
    )


def _layered(case, place, **settings):
    net, (X, Y) = layered_network(case, **settings), map(place, case.data())
    if case.rule == "through_time":
        return lambda: net.train_step(sequence=X, Y=Y)
    if case.call != "train_step":
        return lambda: float((getattr(net, case.call)(X) ** 2).mean())
    changes = []
    if case.intervened:
        states = [x.name for x in case.layers() if isinstance(x, dp.Splitter)]
        changes += [dp.Clamp(states[0], 0, units=slice(None, None, layered_cases.SILENCED))]
        changes += [dp.Scale(f"{states[-1]}->output", layered_cases.WEAKENED)]
    return lambda: net.train_step(X, Y, case.steps, interventions=changes)


def prepare(case, place=np.asarray, **settings):
    """`place` puts the data on the device."""
    if isinstance(case, layered_cases.Layered):
        return _layered(case, place, **settings)
    if case.rule == "through_time":
        return through_time.ours(case, place, **settings)
    net, (X, Y) = network(case, **settings), map(place, case.data())
    clamp = {"0": X, str(len(case.shapes) - 1): Y}
    return {
        "train_step": lambda: net.train_step(X, Y, case.steps),
        "fit": lambda: net.fit(X, Y, 1, case.steps, shuffle=False, progress=False)["energy"][0],
        "predict": lambda: float(np.square(net.predict(X)).mean()),
        "settle": lambda: float(net.settle(clamp, case.steps).energy.mean()),
    }[case.call]
