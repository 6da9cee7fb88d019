"""Train a convolutional predictive coding network on MNIST or Fashion-MNIST."""

import argparse
import time

import deepity as dp

# For each data set: the epochs, and how many pixels a training image may be shifted by.
RECIPES = {"mnist": (7, 1), "fashion_mnist": (10, 0)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", choices=RECIPES, default="mnist")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
parser.add_argument("--rate", type=float, help="a fixed inference rate, in place of the automatic")
parser.add_argument("--validate", action="store_true", help="score on held-out training images")
arguments = parser.parse_args()

epochs, shift = RECIPES[arguments.data]
(X, y), (test_X, test_y) = getattr(dp.datasets, arguments.data)()
if arguments.validate:
    (X, y), (test_X, test_y) = (X[:-10_000], y[:-10_000]), (X[-10_000:], y[-10_000:])
transform = dp.datasets.Transform(padding=shift, mean=X.mean(), std=X.std())
train = dp.datasets.ImageArrays(X.reshape(-1, 1, 28, 28), y, transform)
test = dp.datasets.ImageArrays(test_X.reshape(-1, 1, 28, 28), test_y, transform.for_testing())

# A state after each pool is a quarter of the size of one before it.
net = dp.SimpleConvolutionalPCN(
    *(dp.Convolution(32, 3, 3, pad_h=1, pad_w=1), dp.MaxPool(2), dp.Splitter("h1"), dp.ReLU()),
    *(dp.Convolution(64, 3, 3, pad_h=1, pad_w=1), dp.MaxPool(2), dp.Splitter("h2"), dp.ReLU()),
    *(dp.Flatten(), dp.Linear(64 * 7 * 7, 10)),
    input_shape=train.shape,
    batch_size=64,
    device=arguments.device,
)
net.configure(inference_rate=arguments.rate, lmbda=0.1, use_cross_entropy=True, seed=arguments.seed)
cosine = dp.CosineDecay(warmup=0.05)
history = net.fit(train, epochs=epochs, steps=2, lr_schedule=cosine, validation=test)

print("Accuracy by epoch:", *(f"{accuracy:.2%}" for accuracy in history["val_accuracy"]))
print(f"{sum(history['seconds']):.0f} s, and {time.process_time():.0f} s of processor time")
