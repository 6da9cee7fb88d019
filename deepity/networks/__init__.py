"""The classes that users hold. Each has a model, an executor to run it, and little else."""
