"""Each rule against depth, after one pass over MNIST images, and each layer's gradient size."""

import time

import matplotlib.pyplot as plt
import numpy as np
from mnist_runs import layers, load, parser, print_header, print_row

import deepity as dp

COMMON = {"use_cross_entropy": True, "learning_rate": 0.0005}
MU_PC = {"use_mu_pc_scaling": True, "use_residual_connections": True, "learning_rate": 0.1}
# For each rule: its activation, its options, and its steps, where those are not the default.
RULES = {
    "backprop": (dp.TanH(), COMMON | {"rule": "backprop"}, None),
    "plain PC": (dp.TanH(), COMMON, None),
    "direct": (dp.TanH(), COMMON | {"feedback": "direct", "feedback_rate": 0.0001}, None),
    "error-based": (dp.TanH(), COMMON | {"use_epc": True}, 4),
    "augmented Lagrangian": (dp.TanH(), COMMON | {"rule": "alm"}, None),
    "muPC": (dp.ReLU(), MU_PC, None),
}

command_line = parser(__doc__)
command_line.add_argument("--depths", type=int, nargs="+", default=[8, 16, 32])
command_line.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
command_line.add_argument("--images", type=int, default=20_000)
command_line.add_argument("--plot", default="depth.png")
arguments = command_line.parse_args()
(X, y), scored = load(arguments, standardise=True)
X, y = X[: arguments.images], y[: arguments.images]

count = len(arguments.rules)
figure, axes = plt.subplots(
    1, count, figsize=(1 + 2 * count, 2.8), sharey=True, squeeze=False, layout="constrained"
)
print_header("Rule", *(f"{depth} layers" for depth in arguments.depths))
for ax, name in zip(axes[0], arguments.rules, strict=True):
    (activation, options, steps), cells = RULES[name], []
    for depth in arguments.depths:
        stack = layers([128] * (depth - 1), activation, bias=name != "muPC")
        net = dp.PCN(*stack, device=arguments.device).configure(seed=arguments.seed, **options)
        began = time.process_time()
        history = net.fit(
            X, y, 1, steps, batch_size=64, lr_schedule="cosine", validation=scored, progress=False
        )
        cell = f"{history['val_accuracy'][-1]:.1%}, {time.process_time() - began:.0f} s"
        if name == "backprop":
            gradients = list(net.gradients(X[:64], y[:64]).values())
            sizes = np.hypot(*np.reshape([np.linalg.norm(g) for g in gradients], (-1, 2)).T)
        else:
            report = list(net.diagnose(X[:64], y[:64], steps).values())
            sizes, cell = [x.gradient for x in report], f"{cell}, {report[0].angle:.0f}°"
        cells.append(cell)
        ax.semilogy(range(depth - 1, -1, -1), sizes, label=f"{depth} layers", zorder=-depth)
    ax.set(title=name, xlabel="layers below the output")
    print_row(name, *cells)
print("\nAccuracy, processor time, and the first layer's angle to backprop.")
axes[0, 0].set_ylabel("gradient norm")
axes[0, 0].legend(fontsize="small")
figure.savefig(arguments.plot, dpi=80)
