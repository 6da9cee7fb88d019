"""The contenders on a GPU. Each starts from data that is already there, and waits for the energy.

With `tf32` the peers use the tensor cores for every product, and Deepity has dtype="mixed".
"""

import cupy
import jax
import torch

from benchmarks.contenders import jax_by_hand, ours, torch_by_hand

MOST_UNROLLED = 100  # steps. On a GPU that is faster than a loop, but it is slow to compile


def use_precision(tf32):
    jax.config.update("jax_default_matmul_precision", "tensorfloat32" if tf32 else "highest")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = True


def deepity_steps(case, tf32):
    return {
        "": ours.prepare(case, cupy.asarray, device="cuda", dtype="mixed" if tf32 else "float32")
    }


def jax_steps(case):
    return {"": jax_by_hand.prepare(case, unrolled=case.steps <= MOST_UNROLLED)}


def torch_steps(case):
    layouts = {"channels first": torch.contiguous_format}
    layouts |= {"channels last": torch.channels_last} if case.has_images else {}
    return {name: torch_by_hand.prepare(case, "cuda", x) for name, x in layouts.items()}
