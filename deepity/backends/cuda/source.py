"""The CUDA source of a launch: the templates in `kernels`, filled in for its jobs.

Shapes are constants and addresses are not, so that like kernels share their code.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any

import numpy as np

from deepity.backends.cuda.layout import LANES, THREADS, listed_reads, table_of
from deepity.backends.cuda.routines import Fold, Library
from deepity.backends.cuda.schedule import Job
from deepity.backends.formulas import HASH_MULTIPLIERS, hash_words
from deepity.compiler.ir.node import Constant, Kind, Node, Op, Type
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace import elementwise as ew
from deepity.compiler.trace import structured as st

# Left to itself the compiler would round one expression differently in different kernels.
OPTIONS = ("--std=c++17", "--fmad=false")
MOST_MOVES = 16  # in one transfer

_TEMPLATES = ("terms", "fold", "operands", "warps", "tiles", "launches")
_ANCHORS: dict[Op | None, str] = {
    st.product: "Product",
    st.outer: "Outer",
    st.depthwise: "Depthwise",
    st.depthwise_outer: "DepthwiseOuter",
    st.sample_product: "SampleProduct",
    st.sample_outer: "SampleOuter",
    st.gather: "Gather",
    st.scatter_add: "ScatterAdd",
    st.transpose: "Transpose",
    st.sum_columns: "Columns",
    st.max_columns: "Columns",
    st.sum_batch: "Batch",
    st.sum_pool: "Pool",
    st.max_pool: "Pool",
    st.argmax_pool: "Winners",
    st.unpool: "Unpool",
    st.take: "Take",
}
# Any other operation is a function of the same name.
EXPRESSIONS: dict[Op, str] = {
    ew.broadcast: "{0}",
    ew.stop_gradient: "{0}",
    ew.negative: "-{0}",
    ew.abs: "fabs({0})",
    ew.square: "{0} * {0}",
    ew.isfinite: "fabs({0}) < infinity()",
    ew.tanh: "tanh({0})",  # without any further arguments of a variant's
    ew.sigmoid: "1 / (1 + exp(-{0}))",
    ew.add: "{0} + {1}",
    ew.subtract: "{0} - {1}",
    ew.multiply: "{0} * {1}",
    ew.divide: "{0} / {1}",
    ew.greater: "{0} > {1}",
    ew.greater_equal: "{0} >= {1}",
    ew.equal: "{0} == {1}",
    ew.where: "{0} != 0 ? {1} : {2}",
    ew.causal: f"{{1}} < {{2}} ? {{0}} + real({ew.HIDDEN}) : {{0}}",
}

_EPILOGUE = """
struct Epilogue {{
  using Result = {result};
  Pack in[{operands}];
  DEVICE void load(Job job, Place at) {{
    {loads}
  }}
  DEVICE void store(Job job, Place at, Pack anchor) const {{
    Pack out[{outputs}] = {{}};
#pragma unroll
    for (Index lane = 0; lane < {lanes}; ++lane) {{
      {lines}
    }}
    {stores}
  }}
}};
"""
_ENTRY = """
struct Routines {{
  static DEVICE void run(int routine, Job job, Index number) {{
    switch (routine) {{
      {cases}
    }}
  }}
}};
KERNEL entry(const Launch launch) {{ {form}<Routines>(launch); }}
"""


@cache
def template(name: str) -> str:
    return (resources.files(__package__) / "kernels" / f"{name}.cuh").read_text()


def transfer_source(dtype: np.dtype[Any]) -> str:
    return f"{_preamble(dtype)}constexpr Index MOST_MOVES = {MOST_MOVES};\n{template('transfer')}"


def launch_source(form: str, routines: Sequence[str], dtype: np.dtype[Any]) -> str:
    """`form` is "grouped" or "persistent". A job names its routine by its place in `routines`."""
    part = "tile" if form == "grouped" else "sample"
    spaces = [f"namespace routine{i} {{{text}}}\n" for i, text in enumerate(routines)]
    cases = "\n      ".join(
        f"case {i}: return routine{i}::Routine::{part}(job, number);" for i in range(len(routines))
    )
    entry = _ENTRY.format(cases=cases, form=form)
    return "".join([_preamble(dtype), *map(template, _TEMPLATES), *spaces, entry])


def routine_source(job: Job, plan: Plan) -> str:
    kernel, routine = job
    anchor = "Nothing"
    if kernel.anchor:
        terms = _terms(job, kernel.anchor, plan)
        name = "Stored" if isinstance(routine, Library) else _ANCHORS[routine.problem.op]
        anchor = f"{name}<{terms}>"
    if isinstance(routine, Fold):
        layout = routine.slices, routine.strip, int(routine.is_along_rows)
        instance = _instance("Fold", anchor, "Epilogue", *layout)
    else:
        operands = _instance(f"{name}Operands", terms, *routine.settings)
        sums = "LowPrecisionSums" if routine.problem.low_precision else "ExactSums"
        shape = routine.height, routine.width, routine.depth, routine.stages
        instance = _instance("Tiles", operands, "Epilogue", sums, *shape, int(routine.splits > 1))
    return f"{_epilogue(kernel, plan)}using Routine = {instance};\n"


def _preamble(dtype: np.dtype[Any]) -> str:
    real = "float" if dtype == np.float32 else "double"
    settings = f"using real = {real};\nconstexpr unsigned THREADS = {THREADS};\n"
    return settings + template("hardware") + template("layout")


def _instance(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(map(str, arguments))}>"


def _matrix(type: Type, buffer: Node | None = None) -> str:
    at_step = buffer is not None and buffer.type.kind == Kind.FRAMES and type.kind == Kind.BATCH
    return _instance("Matrix", type.kind.name, type.positions, type.width, int(at_step))


def _terms(job: Job, anchor: Node, plan: Plan) -> str:
    result, table = _matrix(anchor.type), table_of(anchor)
    if isinstance(job.routine, Library):
        return _instance("Terms", result, result, result, "Dense")
    x, y = (_matrix(arg.type, plan.home(arg)) for arg in (anchor.args[0], anchor.args[-1]))
    reads = "Dense"
    if table is not None:
        reads = _instance("Table", listed_reads(table, job.routine.compact).shape[1] - 1)
    merge = "Max" if anchor.op.base in (st.max_columns, st.max_pool) else "Sum"
    return _instance("Terms", result, x, y, reads, merge)


def _epilogue(kernel: Kernel, plan: Plan) -> str:
    operands = kernel.operands
    names = {x: f"in[{i}][lane]" for i, x in enumerate(operands)}
    if kernel.anchor:
        names[kernel.anchor] = "anchor[lane]"
    lines: list[str] = []
    for node in kernel.nodes:
        arguments = [names.get(x) or _immediate(x) for x in node.args]
        expression = _expression(node.op.base, arguments, lines)
        names[node] = f"v{len(lines)}"
        lines.append(f"const real {names[node]} = {expression};")
    lines += [f"out[{i}][lane] = {names[x]};" for i, x in enumerate(kernel.stores.values())]
    loads = [
        f"in[{i}] = {_matrix(x.type, plan.home(x))}(job, Job::BUFFERS + {i}).read(at);"
        for i, x in enumerate(operands)
    ]
    stores = [
        f"{_matrix(kernel.type, x)}(job, Job::BUFFERS + {len(operands) + i}).write(at, out[{i}]);"
        for i, x in enumerate(kernel.stores)
    ]
    return _EPILOGUE.format(
        result=_matrix(kernel.type),
        operands=max(1, len(operands)),
        outputs=len(stores),
        lanes=min(LANES, kernel.type.width),
        loads="\n    ".join(loads),
        lines="\n      ".join(lines),
        stores="\n    ".join(stores),
    )


def _immediate(node: Node) -> str:
    if not isinstance(node, Constant):
        return "real(job.call.step)"
    if math.isnan(node.value):
        return "not_a_number()"
    return f"real({node.value!r})".replace("inf", "infinity()")


def _expression(op: Op, arguments: list[str], lines: list[str]) -> str:
    if op is ew.hash:
        words = [_Unsigned(f"unsigned({x})", lines) for x in arguments]
        return str(hash_words(words, [_Unsigned(f"{m}u", lines) for m in HASH_MULTIPLIERS]))
    if op in EXPRESSIONS:
        return EXPRESSIONS[op].format(*arguments)
    return f"{op.name}({', '.join(arguments)})"


class _Unsigned:
    """A variable of the generated code. Arithmetic on it writes further lines."""

    def __init__(self, expression: str, lines: list[str]) -> None:
        self.name, self.lines = f"v{len(lines)}", lines
        lines.append(f"const unsigned {self.name} = {expression};")

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: object) -> _Unsigned:
        return _Unsigned(f"{self} + {other}", self.lines)

    def __mul__(self, other: object) -> _Unsigned:
        return _Unsigned(f"{self} * {other}", self.lines)

    def __xor__(self, other: object) -> _Unsigned:
        return _Unsigned(f"{self} ^ {other}", self.lines)

    def __rshift__(self, other: object) -> _Unsigned:
        return _Unsigned(f"{self} >> {other}", self.lines)
