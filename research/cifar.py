"""Train a ResNet or VGG-5 on CIFAR-10, with a state after every block and the automatic rate.

`--rule backprop` is the control, by the same recipe. The same command again resumes a run.
"""

import argparse
from pathlib import Path

import deepity as dp

# Of CIFAR-10's training images, by channel.
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rule", default="pc", help="as in configure")
parser.add_argument("-T", "--steps", type=int, help="settling steps (the rule's own default)")
parser.add_argument("--blocks", type=int, default=1, help="at each width: 1 is ResNet-8")
parser.add_argument("--widths", type=int, nargs="+", default=[16, 32, 64], help="of a ResNet")
parser.add_argument("--vgg5", action="store_true", help="in place of the ResNet")
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--padding", type=int, default=0, help="for random crops: 4 in a long run")
parser.add_argument("--learning-rate", type=float, default=0.01)
parser.add_argument("--images", type=int, help="train on only so many")
parser.add_argument("--test", action="store_true", help="score the test set, and hold none out")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--data", type=Path, help="where the archive is (DEEPITY_DATA, or a download)")
parser.add_argument("--device", default="cpu")
parser.add_argument("--runs", type=Path, default="runs", help="the folder for checkpoints")
arguments = parser.parse_args()
if arguments.rule == "backprop" and arguments.steps is not None:
    parser.error("-T does not apply to --rule backprop, which does not settle.")

(X, y), scored = dp.datasets.cifar10(arguments.data)
if not arguments.test:
    kept = len(X) * 9 // 10
    (X, y), scored = (X[:kept], y[:kept]), (X[kept:], y[kept:])
transform = dp.datasets.Transform(padding=arguments.padding, flip=True, mean=MEAN, std=STD)
train = dp.datasets.ImageArrays(X[: arguments.images], y[: arguments.images], transform)

layers = (
    dp.models.vgg5() if arguments.vgg5 else dp.models.resnet(10, arguments.widths, arguments.blocks)
)
net = dp.PCN(layers, input_shape=train.shape, device=arguments.device).configure(
    rule=arguments.rule,
    learning_rate=arguments.learning_rate,
    lmbda=0.01,
    use_cross_entropy=True,
    seed=arguments.seed,
)
recipe = {name: x for name, x in vars(arguments).items() if name not in ("data", "device", "runs")}
name = "-".join(f"{option}={x}".replace(" ", "") for option, x in recipe.items() if x is not None)
history = net.fit(
    train,
    epochs=arguments.epochs,
    steps=arguments.steps,
    batch_size=arguments.batch_size,
    validation=dp.datasets.ImageArrays(*scored, transform.for_testing()),
    lr_schedule=dp.CosineDecay(warmup=0.1),
    checkpoint=arguments.runs / f"cifar-{name}.safetensors",
)
if dp.mpi_rank() == 0:
    accuracies = (f"{x:.2%}" for x in history["val_accuracy"])
    print("Test" if arguments.test else "Held-out", "accuracy by epoch:", *accuracies)
    print(f"Training and scoring took {sum(history['seconds']):,.0f} s.")
