"""Named networks. Each differs from `PCN` in its defaults alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from deepity.checkpoints.values import built_in
from deepity.networks.pcn import PCN

__all__ = [
    "DKPPCN",
    "ConvolutionalPCN",
    "FullPCN",
    "GaussSeidelPCN",
    "SequentialPCN",
    "SimpleConvolutionalPCN",
    "SimplePCN",
]


@built_in
class SimplePCN(PCN):
    """Plain predictive coding on the tree schedule: every state moves at once (Jacobi)."""


@built_in
class SequentialPCN(PCN):
    """The same network as `SimplePCN`."""


@built_in
class GaussSeidelPCN(PCN):
    """States move one after another, and fixed random matrices carry the errors back."""

    _default_schedule = "chain"
    _default_options: ClassVar[dict[str, Any]] = {"feedback": "random"}


@built_in
class DKPPCN(PCN):
    """Direct Kolen-Pollack: learned matrices bring the output's error straight to every layer,
    so one settling step teaches them all."""

    _default_options: ClassVar[dict[str, Any]] = {"feedback": "direct"}


@built_in
class FullPCN(DKPPCN):
    """`DKPPCN`, as the base for the `use_` options. With none of them on, the two are the same."""


@built_in
class SimpleConvolutionalPCN(PCN):
    """Plain predictive coding on images of `input_shape`, as (channels, height, width)."""

    def __init__(self, *layers: Any, input_shape: Sequence[int], **keywords: Any) -> None:
        super().__init__(*layers, input_shape=input_shape, **keywords)


@built_in
class ConvolutionalPCN(PCN):
    """Predictive coding on images of `input_shape`, with a learned precision for every unit."""

    _default_options: ClassVar[dict[str, Any]] = {"precision_rate": 0.01}

    def __init__(
        self, *layers: Any, input_shape: Sequence[int], batch_size: int, **keywords: Any
    ) -> None:
        super().__init__(*layers, input_shape=input_shape, batch_size=batch_size, **keywords)
