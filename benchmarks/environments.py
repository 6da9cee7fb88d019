"""The contenders, and the environments that they run in."""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import processor
from benchmarks.cases import Case

ROOT = Path(__file__).parent.parent
OLDER_PYTHON = "python3.13"  # for the peers that install on no later one


@dataclass(frozen=True)
class Contender:
    label: str
    module: str
    requirements: tuple[str, ...] = ()  # none: it runs in this environment
    variables: Callable[[], dict[str, str]] = dict
    # The case as it runs it, or None if it cannot. Its own model may differ, at the same cost.
    version: Callable = lambda case: case
    lag: int = 0  # it reports the energy from this many steps before the end
    base_python: str = sys.executable

    def python(self):
        """Its interpreter, installed on first use."""
        if not self.requirements:
            return sys.executable
        folder = ROOT / f".venv-{self.module}"
        python, installed = folder / "bin" / "python", folder / "installed.txt"
        if not installed.exists() or installed.read_text().split() != list(self.requirements):
            subprocess.run([self.base_python, "-m", "venv", "--clear", folder], check=True)
            subprocess.run([python, "-m", "pip", "install", "-q", *self.requirements], check=True)
            installed.write_text("\n".join(self.requirements))
        return python

    def environment(self):
        # These two, where set, force OpenBLAS onto slower kernels.
        unset = ["OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"]
        unset += ["PYTHONPATH"] if self.requirements else []  # or Deepity could hide pydeepity
        return {name: x for name, x in os.environ.items() if name not in unset} | self.variables()


def _pydeepity_variables():
    """Its OpenBLAS does not recognise recent processors."""
    kernels = {"amx": "SkylakeX", "avx512": "SkylakeX", "avx2": "Haswell"}.get(
        processor.instruction_set()
    )
    return {"OMP_WAIT_POLICY": "ACTIVE"} | ({"OPENBLAS_CORETYPE": kernels} if kernels else {})


def _pcx_variables():
    """Its JAX is too old to have YNNPACK, and refuses that flag."""
    return {"XLA_FLAGS": os.environ.get("XLA_FLAGS", "").replace(processor.NO_YNNPACK, "").strip()}


def _if_plain(case):
    return case if isinstance(case, Case) and case.is_plain_dense_step else None


def _in_fabricpc(case):
    """Its activations follow the weights, and its transformer has a state inside each MLP."""
    if isinstance(case, Case):
        return _if_plain(case) and replace(case, activation_last=True)
    if case.model != "transformer":
        return None
    from benchmarks.contenders.ours import layered_network

    twin = replace(case, model="fabricpc_transformer")
    return replace(twin, weights=layered_network(twin).state_dict())


OURS = Contender("Deepity", "ours")
MIXED = Contender("Deepity, mixed", "ours_mixed")
PEERS = {
    peer.module: peer
    for peer in [
        Contender(
            "pydeepity",
            "pydeepity",
            ("pydeepity==0.1.0a3",),
            _pydeepity_variables,
            _if_plain,
            base_python=OLDER_PYTHON,
        ),
        Contender(
            "PCX", "pcx", ("pcx==0.6.3",), _pcx_variables, _if_plain, base_python=OLDER_PYTHON
        ),
        Contender("FabricPC", "fabricpc", ("fabricpc==0.6.0",), version=_in_fabricpc, lag=1),
        Contender("JAX", "jax_by_hand"),
        Contender("PyTorch", "torch_by_hand"),
    ]
}
