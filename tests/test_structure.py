"""The shape of the package, and the compiler's own checks."""

import ast
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import deepity as dp
from deepity.compiler.autodiff.gradients import placeholder
from deepity.compiler.ir.node import Kind, Node, Type, tracing
from deepity.compiler.ir.verifier import InvalidProgramError, verify
from deepity.compiler.pipeline import DEBUGGING
from deepity.compiler.trace import structured
from deepity.compiler.trace.batch import samples, variable
from deepity.compiler.trace.loops import Scan
from deepity.compiler.trace.programs import program_of
from deepity.compiler.trace.tensor import Tensor
from deepity.networks.network import Network
from tests.support.compare import assert_identical


def test_no_network_class_has_more_than_three_above_it():
    kinds = [x for x in vars(dp).values() if isinstance(x, type) and issubclass(x, Network)]
    above = [sum("deepity" in base.__module__ for base in kind.__mro__[1:]) for kind in kinds]
    assert len(kinds) >= 11
    assert max(above) <= 3


def carried(x):
    loop = Scan()
    z = loop.carry({"z": x})["z"]
    loop.close({"z": z * z})
    return z


def mistyped(x):
    y = x + 1
    y.node.type = Type(Kind.BATCH, 1, 7)
    return Tensor(y.node, (7,))


FAULTS = {
    "read before it has a value": lambda x: x + placeholder(x),
    "not in its loop's stage": lambda x: carried(x) + 1,
    "in two loops": lambda x: carried(x) + carried(x),
    "two shapes": lambda x: x * variable("w", (3,)) * variable("w", ()),
    "where its op gives": mistyped,
    "misuses the batch axis": lambda x: Tensor(
        Node(replace(structured.sum_batch, sums_over_batch=False), (x.node,))
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_verifier_finds(fault):
    with tracing(), pytest.raises(InvalidProgramError, match=fault):
        verify(program_of({"y": FAULTS[fault](samples("x", (3,)))}))


def test_programs_and_plans_are_logged(caplog):
    with caplog.at_level(logging.DEBUG, "deepity.compiler"):
        dp.PCN(dp.Linear(4, 8), dp.TanH()).predict(np.ones((2, 4)))
    program, plan = (record.getMessage() for record in caplog.records)
    assert "%1 = product('clamp/input', '0.weight'): [batch, 1, 8]" in program
    assert "= product('clamp/input', '0.weight')\n    %2 = add(%1, '0.bias')\n    %3 = tanh" in plan


def test_the_gpu_reuses_buffers_and_adds_no_launch(gpu, monkeypatch):
    def run():
        layers = [x for _ in range(12) for x in (dp.Linear(40, 40), dp.TanH())]
        net = dp.FeedbackChain(layers, device=gpu).configure(seed=0)
        y = net.predict(np.ones((3, 40)))
        ((_, runners),) = net._executor.programs.values()
        (executable,) = (runner.calls.buffers for runner in runners.values())
        launches = sum(len(each) for _, each in executable._blocks)
        return {"y": y, "launches": launches}, len(set(map(id, executable.buffers.values())))

    monkeypatch.setattr("deepity.backends.cuda.schedule.LAUNCH_CYCLES", -1e9)
    reusing, few = run()
    monkeypatch.setattr(DEBUGGING, "off", ("buffer_reuse",))
    apart, many = run()
    assert_identical(reusing, apart)
    assert few <= many - 9


def test_a_long_sequence_needs_no_room_for_an_earlier_wide_batch(monkeypatch):
    net = dp.FeedbackChain(dp.Merger("h"), dp.Linear(8, 8), dp.TanH(), dp.Splitter("h"))
    monkeypatch.setattr("deepity.memory.memory_limit", lambda: 2**24)
    for steps, count in ((10, 2048), (10_000, 2), (10, 2048)):
        assert net.run(np.ones((count, 8)), steps).shape == (steps, count, 8)


def test_every_script_finds_what_it_imports_from_the_package():
    """Some are too slow to run here, such as the benchmarks."""
    root = Path(__file__).parents[1]
    scripts = [
        x for name in ("benchmarks", "examples", "research") for x in (root / name).rglob("*.py")
    ]
    nodes = (node for x in scripts for node in ast.walk(ast.parse(x.read_bytes())))
    imports = [x for x in nodes if isinstance(x, ast.ImportFrom) and x.module.startswith("deepity")]
    assert imports
    for statement in imports:
        exec(ast.unparse(statement), {})
