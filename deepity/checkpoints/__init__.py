"""A whole network in one safetensors file. docs/checkpoints.md defines the format."""
