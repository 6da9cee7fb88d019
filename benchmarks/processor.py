"""The processor, and the instruction set that the contenders may use."""

import os
import platform
from pathlib import Path

HELD = "DEEPITY_BENCH_ISA"  # tells the contenders' processes
# Each instruction set that a run can be held to, and how the later ones' features begin.
BEYOND = {
    "avx512": ("amx",),
    "avx2": ("avx512", "avx10", "avxvnni", "avxifma", "avxneconvert", "amx", "evex"),
}
# XLA's YNNPACK picks AVX-512 whatever the limit, so it is switched off.
NO_YNNPACK = "--xla_cpu_experimental_ynn_fusion_type="


def hold_to(isa):
    """For this process, which must not have compiled anything yet, and those that it starts."""
    os.environ[HELD] = isa
    if isa == "avx2":  # no peer uses AMX for float32
        flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2 {NO_YNNPACK}"
        os.environ.update(
            XLA_FLAGS=flags.strip(),
            ONEDNN_MAX_CPU_ISA="AVX2",
            MKL_ENABLE_INSTRUCTIONS="AVX2",
            ATEN_CPU_CAPABILITY="avx2",
        )
    hold_deepity()


def is_held():
    return HELD in os.environ


def hold_deepity():
    """Hide the later instructions from LLVM, so that Deepity chooses as on a host without them."""
    import llvmlite.binding as llvm

    if is_held():
        features, later = llvm.get_host_cpu_features(), BEYOND[os.environ[HELD]]
        features.update({name: False for name in features if name.startswith(later)})
        llvm.get_host_cpu_features = lambda: features


def instruction_set():
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    names = {"amx-bf16": "amx", "avx512f": "avx512", "avx2": "avx2", "avx": "avx", "neon": "neon"}
    return next((x for flag, x in names.items() if features.get(flag)), platform.machine().lower())


def instruction_set_name():
    return instruction_set().upper().replace("512", "-512").replace("AMX", "AVX-512 and AMX")


def description():
    import llvmlite.binding as llvm

    from deepity.backends.cpu.threads import default_threads

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = f"{names[0] if names else 'this processor'} ({llvm.get_host_cpu_name()})"
    using = "held to" if is_held() else "with"
    return f"{default_threads()} cores of {name}, {using} {instruction_set_name()}"
