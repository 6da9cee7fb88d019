"""Checkpoints that are kept in the repository, which every later release must open.

Beside each, an .npz holds an X and a Y, and what the release that wrote it made of them.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import deepity as dp
from deepity.checkpoints.files import read
from tests.support.compare import assert_close, assert_identical


def trained(net, X, Y, epochs, checkpoint):
    net.fit(X, Y, epochs, 8, decay_rate=0.5, batch_size=2, checkpoint=checkpoint, progress=False)
    return net


def three_samples(name, net, rng):
    return rng.normal(size=(3, *net.wiring.shapes[net.wiring.inputs[0]])), rng.integers(2, size=3)


@dataclass(frozen=True)
class Kept:
    """The files of one format. `configured` builds a case's network from its name."""

    version: int
    configured: Callable
    custom: list

    @property
    def folder(self):
        return Path(__file__).with_name(f"version_{self.version}")

    def path(self, name):
        return self.folder / f"{name}.safetensors"

    def make_missing(self, names, data=three_samples):
        for name in names:
            if not (path := self.path(name)).exists():
                net = self.configured(name)
                X, Y = data(name, net, np.random.default_rng(0))
                outputs = trained(net, X, Y, 1, path).predict(X, 20)
                later = trained(self.configured(name), X, Y, 2, None).state_dict()
                np.savez_compressed(path.with_suffix(".npz"), X=X, Y=Y, outputs=outputs, **later)

    def recorded(self, name):
        """X, Y, the outputs for X, and the weights after one more epoch."""
        with np.load(self.path(name).with_suffix(".npz")) as file:
            arrays = dict(file)
        return arrays.pop("X"), arrays.pop("Y"), arrays.pop("outputs"), arrays

    def held(self, names):
        """Those of these built-in names that some file has, as its network or as a part."""
        text = "".join(repr(read(path)[0]) for path in self.folder.glob("*.safetensors"))
        return {x for x in names if f"'network': {x!r}" in text or f"{{{x!r}: " in text}

    def assert_opens_whole_and_predicts(self, name, device):
        path, (X, _, outputs, _) = self.path(name), self.recorded(name)
        net, (description, arrays) = dp.load(path, device, self.custom), read(path)
        built = self.configured(name)
        assert (type(net), net.options) == (type(built), built.options)
        assert_identical(
            net._snapshot().progress.variables, {x: arrays[x] for x in description["variables"]}
        )
        assert_close(net.predict(X, 20), outputs, 3e-2 if net.dtype == "mixed" else 1e-4)

    def assert_trains_on(self, name, tmp_path):
        X, Y, _, later = self.recorded(name)
        net = trained(self.configured(name), X, Y, 2, shutil.copy(self.path(name), tmp_path))
        assert_close(net.state_dict(), later, 1e-2 if net.dtype == "mixed" else 1e-4)
