"""A program as kernels and buffers, for the back ends that generate code."""
