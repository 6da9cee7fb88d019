"""Give a pretrained ResNet-18 predictive dynamics, and score it over time on noisy photographs."""

import argparse
from collections import OrderedDict
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn

import deepity as dp

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = (
            nn.Conv2d(inputs, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(*shortcut * (stride > 1))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18():
    """With the keys of timm's and torchvision's."""
    parts = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    parts |= {"relu": nn.ReLU(), "maxpool": nn.MaxPool2d(3, 2, 1)}
    for stage, width in enumerate((64, 128, 256, 512), start=1):
        parts[f"layer{stage}"] = nn.Sequential(
            Block(max(64, width // 2), width), Block(width, width)
        )
    parts |= {
        "avgpool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(512, 1000),
    }
    return nn.Sequential(OrderedDict(parts))


def photographs(paths, size):
    images = [ImageOps.fit(Image.open(path).convert("RGB"), (size, size)) for path in paths]
    return ((np.float32(images) / 255 - MEAN) / STD).transpose(0, 3, 1, 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="model.safetensors, of timm/resnet18.a1_in1k for example")
    parser.add_argument("photographs", type=Path, help="a JPEG for each class, in their order")
    parser.add_argument("--count", type=int, default=500, help="to fit on, and as many to score")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument(
        "--noise", type=float, default=0.5, help="in standard deviations of a pixel"
    )
    arguments = parser.parse_args()

    module = resnet18().eval()
    module.load_state_dict(load_file(arguments.weights))
    paths, rng = np.array(sorted(arguments.photographs.glob("*.JPEG"))), np.random.default_rng(0)
    fitted, scored = rng.permutation(len(paths))[: 2 * arguments.count].reshape(2, -1)
    clean, noisy = (photographs(paths[labels], arguments.size) for labels in (fitted, scored))
    noisy += rng.normal(0, arguments.noise, noisy.shape)

    stages = [f"layer{stage}" for stage in range(1, 5)]
    chain = dp.models.predify(dp.from_torch(module, clean, stages), learning_rate=0.003, seed=0)
    chain.fit(clean, epochs=arguments.epochs, steps=1, batch_size=10, lr_schedule=dp.CosineDecay())

    for net, steps in ((chain, 8), (chain.with_schedule("tree"), 16)):
        parts = np.array_split(noisy, -(-len(noisy) // 10))
        guesses = np.hstack(
            [net.run(x, steps, nodes=["output"])["output"].argmax(-1) for x in parts]
        )
        accuracy = (guesses == scored).mean(1)
        plt.plot(range(1, steps + 1), 100 * accuracy, "o-", label=net.schedule.name)
        print(net.schedule.name, *(f"{x:.1%}" for x in accuracy))
    plt.xlabel("timestep")
    plt.ylabel("top-1 accuracy on noisy photographs (%)")
    plt.legend()
    plt.savefig("pretrained_feedback.png", dpi=100)
