"""The processor that code is generated for, and the tile shapes that suit it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

MAX_TILE_ROWS = 8  # each row takes an address register


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    first_cache: int = 2**15  # bytes for each core
    second_cache: int = 2**20

    @staticmethod
    @cache
    def host() -> Target:
        triple = llvm.get_process_triple()
        features = llvm.get_host_cpu_features()
        if features.get("avx512f"):
            shape = 64, 32
        elif features.get("avx"):
            shape = 32, 16
        else:
            shape = 16, 16 if triple.startswith("x86") else 32
        return Target(triple, llvm.get_host_cpu_name(), features.flatten(), *shape, **_caches())

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def tile_rows(self, vectors: int) -> int:
        """How many rows of accumulators fit beside one row of weights and a broadcast input."""
        return min(MAX_TILE_ROWS, (self.registers - vectors - 1) // vectors)

    def registers_at_once(self, vectors: int) -> int:
        """For elementwise work on rows this many vectors wide."""
        return 2 if vectors % 2 == 0 else 1

    def panel_vectors(self, vectors: int) -> int:
        """The width of the panels for a matrix this many vectors wide: the least padding wins."""
        choices = (4, 3, 5) if self.registers >= 32 else (2, 3)
        if vectors <= max(choices) or vectors == 5:  # which would otherwise pad a fifth
            return vectors
        return min(choices, key=lambda panel: -vectors % panel)

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=self.features, opt=2, jit=True
        )


def _caches() -> dict[str, int]:
    """The sizes of the data caches, which Linux lists in kB. Elsewhere the defaults stand."""
    folder = Path("/sys/devices/system/cpu/cpu0/cache")
    sizes = {"first_cache": folder / "index0/size", "second_cache": folder / "index2/size"}
    return {
        name: 1024 * int(path.read_text().strip("K\n"))
        for name, path in sizes.items()
        if path.exists()
    }
