import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_module(module, *arguments, launcher=(), **variables):
    """Run a script of the tests in a fresh process, free of PyTorch's and JAX's threads."""
    return subprocess.run(
        [*launcher, sys.executable, "-m", module, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PYTHONUTF8": "1"} | variables,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )


def assert_succeeds(module, *arguments, **options):
    finished = run_module(module, *arguments, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout
