"""Accuracy against depth after one pass over MNIST images, and each layer's gradient size."""

import matplotlib.pyplot as plt
from mnist_runs import layers, load, parser, print_header, print_row

import deepity as dp

COMMON = {"use_cross_entropy": True, "learning_rate": 0.0005}
MU_PC = {"use_mu_pc_scaling": True, "use_residual_connections": True, "learning_rate": 0.1}
# For each rule: its activation, its options, and its steps, where those are not the default.
RULES = {
    "backprop": (dp.TanH(), COMMON | {"rule": "backprop"}, 0),
    "plain PC": (dp.TanH(), COMMON, None),
    "direct": (dp.TanH(), COMMON | {"feedback": "direct", "feedback_rate": 0.0001}, 1),
    "error-based": (dp.TanH(), COMMON | {"use_epc": True}, 4),
    "muPC": (dp.ReLU(), MU_PC, None),
}

command_line = parser(__doc__)
command_line.add_argument("--depths", type=int, nargs="+", default=[4, 8, 16, 32, 64])
command_line.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
command_line.add_argument("--images", type=int, default=20_000)
command_line.add_argument("--plot", default="depth.png")
arguments = command_line.parse_args()
(X, y), scored = load(arguments, standardise=True)
X, y = X[: arguments.images], y[: arguments.images]

figure, axes = plt.subplots(1, len(RULES), figsize=(12, 2.8), sharey=True, layout="constrained")
print_header("Layers", *RULES)
for depth in arguments.depths:
    cells = []
    for ax, (name, (activation, options, steps)) in zip(axes, RULES.items(), strict=True):
        stack = layers([128] * (depth - 1), activation, bias=name != "muPC")
        net = dp.PCN(*stack, device=arguments.device)
        net.configure(seed=arguments.seed, **options)
        history = net.fit(
            X, y, 1, steps, batch_size=64, lr_schedule="cosine", validation=scored, progress=False
        )
        if name == "backprop":
            gradients = list(net.gradients(X[:64], y[:64]).values())
            squares = [(g**2).sum() for g in gradients]
            sizes = [(w + b) ** 0.5 for w, b in zip(squares[::2], squares[1::2], strict=True)]
        else:
            sizes = [layer.gradient for layer in net.diagnose(X[:64], y[:64], steps).values()]
        taught = sum(size > 1e-6 * max(sizes) for size in sizes)
        cells.append(f"{history['val_accuracy'][-1]:.1%} ({taught})")
        ax.semilogy(range(depth - 1, -1, -1), sizes, label=f"{depth} layers", zorder=-depth)
        ax.set(title=name, xlabel="layers below the output", ylim=(1e-12, 1e4))
        ax.set_xscale("symlog", linthresh=1)
    print_row(depth, *cells)
print("\nIn brackets: the layers whose gradient is at least a millionth of the largest.")
axes[0].set_ylabel("gradient norm")
axes[0].legend(fontsize="small")
figure.savefig(arguments.plot, dpi=80)
