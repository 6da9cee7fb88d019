"""FabricPC, through its jitted training step. `environments.py` says how its models differ."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
from fabricpc import nodes as kinds
from fabricpc.core import activations
from fabricpc.core.inference import InferenceSGD
from fabricpc.core.topology import Edge
from fabricpc.graph_assembly import TaskMap, graph
from fabricpc.graph_initialization import initialize_params
from fabricpc.training import make_train_step

from benchmarks.cases import LEARNING_RATE, WEIGHT_DECAY
from benchmarks.layered_cases import Layered

ACTIVATIONS = {
    "tanh": activations.TanhActivation(),
    "sigmoid": activations.SigmoidActivation(),
    "relu": activations.ReLUActivation(),
}


def _dense(case):
    """The nodes, the edges, and the arrays of each node after the first."""
    hidden, top = {"activation": ACTIVATIONS[case.activation]}, len(case.widths) - 1
    nodes = [
        kinds.Linear((width,), f"n{i}", **(hidden if 0 < i < top else {}))
        for i, width in enumerate(case.widths)
    ]
    edges = [Edge(a, b.slot("in")) for a, b in pairwise(nodes)]
    arrays = [{f"n{i}->n{i + 1}:in": w.T} for i, (w, _) in enumerate(case.weights())]
    return nodes, edges, arrays


def _transformer(case):
    """The graph of its `create_deep_transformer`, spared the rotations and muPC's scaling."""
    classes, width, heads = (case.sizes[x] for x in ("classes", "width", "heads"))
    stream, inner = (*case.shape, width), (*case.shape, 4 * width)
    table, *given = case.weights.values()
    given = (x.T for x in given)

    def taken(*names):
        return dict(zip(names, given, strict=False))

    nodes = [
        kinds.Linear(case.shape, "tokens"),
        kinds.EmbeddingNode(stream, "embed", classes, width),
    ]
    skips, arrays = [], [{"embeddings": table}]
    for number in range(case.sizes["blocks"]):
        mixed = kinds.MhaResidualNode(stream, f"mixed{number}", width, heads, use_rope=False)
        out = kinds.Mlp2ResidualNode(stream, f"out{number}", width, 4 * width)
        skips += [Edge(nodes[-1], mixed.slot("skip")), Edge(mixed, out.slot("residual"))]
        nodes += [mixed, kinds.LnMlp1Node(inner, f"inner{number}", width, 4 * width), out]
        attention = taken("ln_gamma", "ln_beta", "W", "b", "W_o", "b_o")
        for kind in "Wb":
            parts = np.split(attention.pop(kind), 3, -1)
            attention |= {f"{kind}_{x}": part for x, part in zip("qkv", parts, strict=True)}
        arrays += [
            attention,
            taken("ln_gamma", "ln_beta", "W_ff1", "b_ff1"),
            taken("W_ff2", "b_ff2"),
        ]
    nodes.append(kinds.VocabProjectionNode((*case.shape, classes), "scores", classes, width))
    edges = [Edge(a, b.slot("in")) for a, b in pairwise(nodes)]
    return nodes, edges + skips, [*arrays, taken("W_out", "b_out")]


def prepare(case):
    is_transformer = isinstance(case, Layered)
    nodes, edges, arrays = (_transformer if is_transformer else _dense)(case)
    structure = graph(
        nodes=nodes,
        edges=edges,
        task_map=TaskMap(x=nodes[0], y=nodes[-1]),
        inference=InferenceSGD(eta_infer=case.inference_rate, infer_steps=case.steps),
    )
    key = jax.random.PRNGKey(0)
    weights = initialize_params(structure, key)
    for node, given in zip(nodes[1:], arrays, strict=True):
        own = weights.nodes[node.name]
        for name, x in given.items():
            (own.weights if name in own.weights else own.biases)[name] = jnp.asarray(x)
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    train, state = make_train_step(structure, optimizer), optimizer.init(weights)
    batch = dict(zip("xy", map(jnp.asarray, case.data()), strict=True))
    tokens = case.shape[0] if is_transformer else 1  # its energy is a mean over them

    def step():
        nonlocal weights, state
        weights, state, metrics, _ = train(weights, state, batch, key)
        return tokens * float(metrics["energy"])

    return step
