"""Rewrites, each from a program to a new one. `deepity.compiler.pipeline` lists them."""
