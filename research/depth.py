"""Every rule against depth, after one pass over MNIST images, and each layer's gradient size."""

import math
import time
import warnings
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from mnist_runs import layers, load, parser, print_header, print_row

import deepity as dp

# For each network: its activation, whether it has biases, and its options.
NETWORKS = {
    "muPC": (
        dp.ReLU(),
        False,
        {"use_mu_pc_scaling": True, "use_residual_connections": True, "learning_rate": 0.03},
    ),
    "tanh": (dp.TanH(), True, {"learning_rate": 0.0005}),
}
RULES = {
    "backprop": {"rule": "backprop"},
    "plain PC": {},
    "Nesterov solver": {"solver": "nesterov"},
    "Adam solver": {"solver": "adam"},
    "augmented Lagrangian": {"rule": "alm"},
    "forward updates": {"rule": "forward_update"},
    "fixed predictions": {"rule": "fixed_prediction"},
    "Z-IL": {"rule": "z_il"},
    "equilibrium propagation": {"rule": "ep"},
    "incremental": {"use_ipc": True},
    "Monte Carlo": {"rule": "monte_carlo", "noise": 0.01},
    "random feedback": {"feedback": "random"},
    "direct feedback": {"feedback": "direct", "feedback_rate": 0.0001},
    "error-based": {"use_epc": True},
}
# The default number grows with the depth, which error-based PC is there to avoid.
STEPS = {"error-based": 4}
PANELS_ACROSS = 4


class Study(NamedTuple):
    width: int
    images: int
    batch: int
    depths: list[int]
    rows: list[tuple[str, str]]  # a rule and a network


ON_TANH = [("backprop", "tanh"), ("plain PC", "tanh")]
STUDIES = {
    "rules": Study(32, 4800, 32, [8, 32, 128], [(rule, "muPC") for rule in RULES] + ON_TANH),
    "plain": Study(128, 20_000, 64, [8, 16, 32], ON_TANH),
}

command_line = parser(__doc__)
command_line.add_argument("study", nargs="?", choices=STUDIES, default="rules")
command_line.add_argument("--depths", type=int, nargs="+")
command_line.add_argument("--rules", nargs="+", choices=RULES)
command_line.add_argument("--images", type=int)
command_line.add_argument("--plot", default="depth.png")
arguments = command_line.parse_args()
study = STUDIES[arguments.study]
depths, images = arguments.depths or study.depths, arguments.images or study.images
rows = [row for row in study.rows if row[0] in (arguments.rules or RULES)]
if missing := set(arguments.rules or ()).difference(rule for rule, _ in rows):
    command_line.error(f"The {arguments.study} study has no {sorted(missing)}.")
(X, y), scored = load(arguments, standardise=True)
X, y = X[:images], y[:images]


def network(rule, kind, depth):
    activation, bias, options = NETWORKS[kind]
    net = dp.PCN(*layers([study.width] * (depth - 1), activation, bias), device=arguments.device)
    return net.configure(seed=arguments.seed, use_cross_entropy=True, **options, **RULES[rule])


def measure(rule, kind, depth):
    """A cell of the table, and the size of each layer's gradient after training."""
    net, steps, probe = network(rule, kind, depth), STEPS.get(rule), (X[:64], y[:64])
    began = time.process_time()
    history = net.fit(
        X,
        y,
        steps=steps,
        batch_size=study.batch,
        lr_schedule="cosine",
        validation=scored,
        progress=False,
    )
    cell = f"{history['val_accuracy'][-1]:.1%}, {time.process_time() - began:.1f} s"
    if rule == "backprop":
        squares = [np.sum(np.square(g, dtype=float)) for g in net.gradients(*probe).values()]
        return cell, np.sqrt(np.reshape(squares, (depth, -1)).sum(axis=1))
    report = list(net.diagnose(*probe, steps).values())
    if rule != "incremental":  # whose last gradient is taken at other weights than backprop's
        cell += ", no gradient" if math.isnan(report[0].angle) else f", {report[0].angle:.0f}°"
    return cell, [layer.gradient for layer in report]


across = min(PANELS_ACROSS, len(rows))
down = math.ceil(len(rows) / across)
size = 1 + 2.4 * across, 0.6 + 1.7 * down
figure, axes = plt.subplots(
    down, across, figsize=size, sharex=True, sharey=True, squeeze=False, layout="constrained"
)
notes = []
print_header("Rule", *(f"{depth} layers" for depth in depths))
for ax, (rule, kind) in zip(axes.flat, rows, strict=False):
    name, cells = rule if kind == "muPC" else f"{rule}, {kind}", []
    ax.set(title=name, yscale="log")
    for depth in depths:
        try:
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                cell, sizes = measure(rule, kind, depth)
        except dp.DivergenceError:
            cell, sizes = "diverges", np.full(depth, np.nan)
        cells.append(cell)
        notes += [f"{name}, {depth} layers: {warning.message}" for warning in warned]
        ax.plot(range(depth - 1, -1, -1), sizes, label=f"{depth} layers", zorder=-depth)
    print_row(name, *cells)
print("\nAccuracy, processor time, and the first layer's angle to backprop.", *notes, sep="\n")
figure.supxlabel("layers below the output")
figure.supylabel("gradient norm")
axes[0, 0].legend(fontsize="small")
figure.savefig(arguments.plot, dpi=80)
