"""A small language over llvmlite's builder, so that a generator reads like the loops it emits.

Addresses, counts and strides are all 64-bit integers, and strides are in bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from llvmlite import ir

from deepity.backends.cpu.target import Target

WORD = 8
I8, I32, I64, VOID = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.VoidType()
POINTER, DOUBLE = ir.PointerType(), ir.DoubleType()


def _operator[V: Value](instruction: str, swapped: bool = False) -> Callable[[V, Any], V]:
    def emit(self: V, other: Any) -> V:
        operands = [self.ir, self.like(other).ir]
        result = getattr(self.builder, instruction)(*(operands[::-1] if swapped else operands))
        return type(self)(self.builder, result)

    return emit


def _comparison(instruction: str, relation: str) -> Callable[[Any, Any], Int]:
    def emit(self: Value, other: Any) -> Int:
        compare = getattr(self.builder, instruction)
        return Int(self.builder, compare(relation, self.ir, self.like(other).ir))

    return emit


class Value:
    """A number, or a vector of them, in the function being generated."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.ir = value

    def like(self, other: Any) -> Self:
        """`other`, made a constant of this type if it is a Python number."""
        if isinstance(other, Value):
            return other  # type: ignore[return-value]
        return type(self)(self.builder, _splat_constant(self.ir.type, other))

    def __bool__(self) -> bool:
        raise TypeError("A generated value is not known until the code runs.")


class Int(Value):
    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", swapped=True)
    __mod__ = _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__ = _comparison("icmp_signed", "<"), _comparison("icmp_signed", "<=")
    __gt__, __ge__ = _comparison("icmp_signed", ">"), _comparison("icmp_signed", ">=")
    equals, differs = _comparison("icmp_signed", "=="), _comparison("icmp_signed", "!=")

    def select[V: Value](self, chosen: V, otherwise: V | float) -> V:
        picked = self.builder.select(self.ir, chosen.ir, chosen.like(otherwise).ir)
        return type(chosen)(self.builder, picked)

    def at_most(self, limit: Word) -> Int:
        return (self < limit).select(self, limit)

    def at_least(self, limit: Word) -> Int:
        return (self > limit).select(self, limit)


class Real(Value):
    __add__, __radd__ = _operator("fadd"), _operator("fadd", swapped=True)
    __mul__, __rmul__ = _operator("fmul"), _operator("fmul", swapped=True)
    __sub__, __rsub__ = _operator("fsub"), _operator("fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", swapped=True)
    __lt__, __le__ = _comparison("fcmp_ordered", "<"), _comparison("fcmp_ordered", "<=")
    __gt__, __ge__ = _comparison("fcmp_ordered", ">"), _comparison("fcmp_ordered", ">=")
    equals, differs = _comparison("fcmp_ordered", "=="), _comparison("fcmp_unordered", "!=")

    def __neg__(self) -> Real:
        return Real(self.builder, self.builder.fneg(self.ir))


type Word = Int | int


class Variable[V: Value]:
    """A value that loops and branches may change."""

    def __init__(self, emitter: Emitter, initial: V) -> None:
        self._like = initial
        self._slot = emitter.stack_slot(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> V:
        builder = self._like.builder
        return type(self._like)(builder, builder.load(self._slot, typ=self._like.ir.type))

    @value.setter
    def value(self, new: V) -> None:
        self._like.builder.store(new.ir, self._slot)


class Emitter:
    """Generates one function, which takes integers and returns nothing."""

    def __init__(
        self, module: ir.Module, name: str, arity: int, target: Target, itemsize: int
    ) -> None:
        self.target = target
        self.itemsize = itemsize
        self.scalar_type = ir.FloatType() if itemsize == 4 else DOUBLE
        self.use_registers(1)
        self.module = module
        self._pointers: dict[tuple[ir.Block, ir.Value], ir.Value] = {}
        function = ir.Function(self.module, ir.FunctionType(VOID, [I64] * arity), name)
        function.attributes.add("nounwind")
        self._slots = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._slots.position_before(self._slots.branch(self.builder.block))
        self.arguments = [Int(self.builder, argument) for argument in function.args]

    def use_registers(self, count: int) -> None:
        """Make each vector span several registers, whose chains of instructions then overlap."""
        self.vector_bytes = count * self.target.vector_bytes
        self.lanes = self.vector_bytes // self.itemsize
        self.vector_type = ir.VectorType(self.scalar_type, self.lanes)

    # Values

    def word(self, value: Word) -> Int:
        return value if isinstance(value, Int) else Int(self.builder, I64(value))

    def vector(self, value: float | Sequence[float]) -> Real:
        if isinstance(value, Sequence):
            return Real(self.builder, ir.Constant(self.vector_type, [float(x) for x in value]))
        return Real(self.builder, _splat_constant(self.vector_type, value))

    def splat(self, x: Real | Int) -> Real:
        scalar = self.builder.sitofp(x.ir, self.scalar_type) if isinstance(x, Int) else x.ir
        first = self.builder.insert_element(self.vector_type(ir.Undefined), scalar, I32(0))
        return self.shuffle(Real(self.builder, first), Real(self.builder, first), [0] * self.lanes)

    def index_below(self, count: Int, x: Real) -> Int:
        """A number as an index, or -1 unless it is a whole one from 0 to below `count`."""
        builder = self.builder
        is_inside = (x >= 0) & (x < Real(builder, builder.sitofp(count.ir, self.scalar_type)))
        index = Int(builder, builder.fptosi(is_inside.select(x, -1).ir, I64))
        return x.equals(Real(builder, builder.sitofp(index.ir, self.scalar_type))).select(index, -1)

    def shuffle(self, a: Real, b: Real, lanes: Sequence[int]) -> Real:
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return Real(self.builder, self.builder.shuffle_vector(a.ir, b.ir, mask))

    def interleaved(self, a: Real, b: Real) -> list[Real]:
        """a[0], b[0], a[1], b[1] and so on, in two vectors."""
        order = [lane // 2 + lane % 2 * self.lanes for lane in range(2 * self.lanes)]
        return [self.shuffle(a, b, half) for half in (order[: self.lanes], order[self.lanes :])]

    def folded(self, x: Real, combine: Callable[[Real, Real], Real]) -> Real:
        """All the lanes combined, in every lane."""
        for level in range(self.lanes.bit_length() - 1):
            x = combine(x, self.shuffle(x, x, [lane ^ (1 << level) for lane in range(self.lanes)]))
        return x

    def converted(self, x: Real, element: ir.Type) -> Real:
        """To the other precision."""
        convert = self.builder.fpext if element is DOUBLE else self.builder.fptrunc
        return Real(self.builder, convert(x.ir, ir.VectorType(element, x.ir.type.count)))

    def bits(self, x: Real) -> Int:
        integers = ir.VectorType(ir.IntType(8 * self.itemsize), self.lanes)
        return Int(self.builder, self.builder.bitcast(x.ir, integers))

    def from_bits(self, bits: Int) -> Real:
        return Real(self.builder, self.builder.bitcast(bits.ir, self.vector_type))

    def lanes_set(self, truths: Int) -> Int:
        """A vector of truths, as the bits of one number."""
        return Int(self.builder, self.builder.bitcast(truths.ir, ir.IntType(self.lanes)))

    def truths(self, bits: Int) -> Int:
        """The reverse of `lanes_set`."""
        lowest = self.builder.trunc(bits.ir, ir.IntType(self.lanes))
        return Int(
            self.builder, self.builder.bitcast(lowest, ir.VectorType(ir.IntType(1), self.lanes))
        )

    def variable[V: Value](self, initial: V) -> Variable[V]:
        return Variable(self, initial)

    def stack_slot(self, type: ir.Type) -> ir.Value:
        slot = self._slots.alloca(type)
        slot.type = POINTER
        return slot

    def intrinsic(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        name = f"llvm.{name}"
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [x.type for x in arguments]), name)
        return self.builder.call(self.module.globals[name], arguments)

    def math(self, name: str, *arguments: Real | float) -> Real:
        """One of LLVM's functions on vectors, such as sqrt."""
        values = [x.ir if isinstance(x, Real) else self.vector(x).ir for x in arguments]
        typed = f"{name}.v{self.lanes}{values[0].type.element.intrinsic_name}"
        return Real(self.builder, self.intrinsic(typed, values[0].type, *values))

    def fma(self, a: Real | float, b: Real | float, c: Real | float) -> Real:
        return self.math("fmuladd", a, b, c)

    # Memory

    def pointer(self, address: Int, offset: Word = 0) -> ir.Value:
        key = self.builder.block, address.ir  # for less text to write out and to parse
        if (base := self._pointers.get(key)) is None:
            base = self._pointers[key] = self.builder.inttoptr(address.ir, POINTER)
        if isinstance(offset, int) and not offset:
            return base
        return self.builder.gep(base, [self.word(offset).ir], source_etype=I8)

    def load_word(self, address: Int, index: Word = 0) -> Int:
        return Int(self.builder, self.builder.load(self.pointer(address, index * WORD), typ=I64))

    def load_fields[T](self, kind: type[T], address: Int, index: Word = 0) -> T:
        """A named tuple of words, from a list of them."""
        size = len(kind._fields)  # type: ignore[attr-defined]
        first = address + index * size * WORD if isinstance(index, Int) or index else address
        return kind(*(self.load_word(first, field) for field in range(size)))

    def load_scalar(self, address: Int, offset: Word = 0) -> Real:
        return Real(
            self.builder, self.builder.load(self.pointer(address, offset), typ=self.scalar_type)
        )

    def load(self, address: Int, offset: Word = 0) -> Real:
        pointer, alignment = self.pointer(address, offset), self.target.vector_bytes
        return Real(self.builder, self.builder.load(pointer, align=alignment, typ=self.vector_type))

    def load_repeated(self, address: Int, offset: Word, count: int) -> Real:
        """`count` numbers, repeated across a vector."""
        if count == 1:
            return self.splat(self.load_scalar(address, offset))
        x = self.load_unaligned(address, offset, ir.VectorType(self.scalar_type, count))
        return self.shuffle(x, x, [lane % count for lane in range(self.lanes)])

    def load_unaligned(self, address: Int, offset: Word, type: ir.Type | None = None) -> Real:
        pointer = self.pointer(address, offset)
        return Real(self.builder, self.builder.load(pointer, align=1, typ=type or self.vector_type))

    def store(self, value: Value, address: Int, offset: Word = 0) -> None:
        is_wide = value.ir.type == self.vector_type
        alignment = self.target.vector_bytes if is_wide else None
        self.builder.store(value.ir, self.pointer(address, offset), alignment)

    def store_unaligned(self, value: Value, address: Int, offset: Word) -> None:
        self.builder.store(value.ir, self.pointer(address, offset), 1)

    def prefetch(
        self, address: Int, offset: Word = 0, level: int = 1, to_write: bool = False
    ) -> None:
        """Ask for a cache line. Any address is safe."""
        self.intrinsic(
            "prefetch.p0",
            VOID,
            self.pointer(address, offset),
            I32(int(to_write)),
            I32(4 - level),
            I32(1),
        )

    def on_stack(self, words: Sequence[Word]) -> Int:
        """The address of a copy of these words."""
        address = self.words_on_stack(len(words))
        for index, word in enumerate(words):
            self.store(self.word(word), address, index * WORD)
        return address

    def words_on_stack(self, count: int, type: ir.Type = I64) -> Int:
        """The address of room for so many words, or so many of another type."""
        slot = self.stack_slot(ir.ArrayType(type, count))
        return Int(self.builder, self.builder.ptrtoint(slot, I64))

    # Control

    def call(self, function: Int, *arguments: Word) -> None:
        signature = ir.FunctionType(VOID, [I64] * len(arguments))
        callee = self.builder.inttoptr(function.ir, signature.as_pointer())
        self.builder.call(callee, [self.word(x).ir for x in arguments])

    def invoke(self, closure: Int, *arguments: Word) -> None:
        self.call(self.load_word(closure), closure, *arguments)

    @contextmanager
    def when(self, condition: Int) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    @contextmanager
    def repeat_while(self, condition: Callable[[], Int]) -> Iterator[None]:
        body, done = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(condition().ir, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition().ir, body, done)
        self.builder.position_at_end(done)

    @contextmanager
    def loop(self, start: Word, stop: Word, step: Word = 1) -> Iterator[Int]:
        counter = self.variable(self.word(start))
        with self.repeat_while(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step


class _Splat(ir.Constant):  # type: ignore[misc]
    """A vector constant in LLVM's short form, which llvmlite would spell out lane by lane."""

    def __init__(self, type: ir.VectorType, element: ir.Constant) -> None:
        self.type, self.constant = type, element

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


def _splat_constant(type: ir.Type, number: float) -> ir.Constant:
    if isinstance(type, ir.VectorType):
        return _Splat(type, _splat_constant(type.element, number))
    return type(number if isinstance(type, ir.IntType) else float(number))
