"""A whole network in one safetensors file. docs/checkpoints.md defines the format."""

from deepity.checkpoints.files import CheckpointError

__all__ = ["CheckpointError"]
