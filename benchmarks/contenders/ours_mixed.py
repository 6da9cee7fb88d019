"""Deepity with 16-bit products."""

from benchmarks.contenders import ours


def prepare(case):
    return ours.prepare(case, dtype="mixed")
