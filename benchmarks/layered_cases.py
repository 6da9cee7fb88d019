"""Cases whose network is any list of Deepity's layers, and the table of all the fixed cases."""

from dataclasses import dataclass

import numpy as np

from benchmarks.cases import CASES, INFERENCE_RATE

# The interventions: every third unit of the first state is held at 0, and the last edge is halved.
SILENCED, WEAKENED = 3, 0.5


@dataclass(frozen=True)
class Layered:
    """`model` names a function in `models.py`, which takes `sizes`. `shape` is one sample's."""

    name: str
    model: str
    sizes: dict
    shape: tuple[int, ...]
    batch: int
    steps: int  # of settling, or frames of a sequence
    floor: float | None = None
    call: str = "train_step"
    rule: str = "pc"
    solver: str = "gradient"
    inference_rate: float | None = INFERENCE_RATE
    intervened: bool = False
    has_raw_data: bool = False  # float64 arrays and class indices
    weights: dict | None = None  # for a contender that cannot ask Deepity for them

    @property
    def has_images(self):
        return len(self.shape) == 3

    @property
    def reads_tokens(self):
        """Such a case has cross-entropy, and a target for each token."""
        return self.model.endswith("transformer")

    def layers(self):
        from benchmarks import models  # late, since a peer's environment may lack Deepity

        return getattr(models, self.model)(self.shape, **self.sizes)

    def data(self):
        rng, classes = np.random.default_rng(0), self.sizes["classes"]
        if self.reads_tokens:
            return tuple(rng.integers(classes, size=(2, self.batch, *self.shape)))
        frames = [self.steps] * (self.rule == "through_time")
        X = rng.standard_normal((*frames, self.batch, *self.shape))
        if self.has_raw_data:
            return X, rng.integers(classes, size=self.batch)
        return X.astype(np.float32), rng.uniform(-1, 1, (self.batch, classes)).astype(np.float32)


SMALL, LARGE = (3, 32, 32), (3, 224, 224)
PAIRS = {"classes": 10, "widths": (64, 128, 256)}
RESNET10 = {"classes": 10, "widths": (32, 64, 128, 256)}
NARROW = {"classes": 65, "width": 64, "heads": 8, "blocks": 2}
WIDE = {"classes": 65, "width": 256, "heads": 8, "blocks": 4}
LSTM = {"classes": 10, "cell": "LSTM", "width": 256}
CONV_LSTM = {"classes": 10, "cell": "ConvLSTM", "width": 32}

FIXED = CASES | {
    case.name: case
    for case in [
        Layered("predict-1x224", "conv_pairs", PAIRS, LARGE, 1, 0, 1.2, "predict"),
        Layered("predict-8x224", "conv_pairs", PAIRS, LARGE, 8, 0, 1.5, "predict"),
        Layered("predict-64x32", "conv_pairs", PAIRS, SMALL, 64, 0, 1.5, "predict"),
        Layered("resnet18-1", "resnet18", {"classes": 1000}, LARGE, 1, 0, 1.2, "predict"),
        Layered("resnet18-32", "resnet18", {"classes": 1000}, LARGE, 32, 0, 1.5, "predict"),
        Layered("vgg7", "vgg7", {"classes": 200}, (3, 56, 56), 128, 12, 3),
        Layered("resnet10", "resnet", RESNET10, SMALL, 64, 12, 2, inference_rate=0.02),
        Layered("transformer", "transformer", NARROW, (128,), 16, 12, 2),
        Layered("transformer-wide", "transformer", WIDE, (256,), 4, 8, 1.5),
        Layered("lstm", "recurrent", LSTM, (64,), 64, 100, 1.3, rule="through_time"),
        Layered("convlstm", "recurrent", CONV_LSTM, SMALL, 16, 10, 1.5, rule="through_time"),
    ]
}
