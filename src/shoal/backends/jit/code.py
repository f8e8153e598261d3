"""Values and control flow for kernels.

A kernel is a Python function that runs once, to emit LLVM IR. Its `Value`s stand for registers, so `a + b` emits an
instruction. Python's own loops and conditions unroll and specialise the kernel; `Code.range` and `Code.when` emit
run-time ones. Addresses and scalar integers are int64. Float instructions carry no fast-math flags, so LLVM never
reorders or fuses them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir

Type: TypeAlias = Any  # an llvmlite type
Operand: TypeAlias = "Value | int | float"
Struct = TypeVar("Struct")

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64, VOID = ir.HalfType(), ir.FloatType(), ir.DoubleType(), ir.VoidType()


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


def _arithmetic(
    on_integers: str, on_floats: str = "", *, reverse: bool = False
) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        operands = [self.raw, self.coerce(other).raw]
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return Value(self.builder, emit(*(operands[::-1] if reverse else operands)))

    return method


def _comparison(operator: str) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, emit(operator, self.raw, self.coerce(other).raw))

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. Division and `>>` treat integers as unsigned; comparisons treat them as signed."""

    builder: Any
    raw: Any

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reverse=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", reverse=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at run time, so Python can't branch on it; use Code.when")

    @property
    def type(self) -> Type:
        return self.raw.type

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return int(getattr(self.type, "count", 0))

    @property
    def element(self) -> Type:
        return self.type.element if self.lanes else self.type

    @property
    def is_float(self) -> bool:
        return self.element in (F16, F32, F64)

    def type_with(self, element: Type) -> Type:
        """The type with this value's lane count and another element type."""
        return vector(element, self.lanes) if self.lanes else element

    def coerce(self, other: Operand) -> "Value":
        """`other` in this value's shape: a number becomes a constant, and a scalar fills every lane."""
        if not isinstance(other, Value):
            return Value(self.builder, self.type([other] * self.lanes if self.lanes else other))
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def splat(self, lanes: int) -> "Value":
        one = self.builder.insert_element(vector(self.type, 1)(ir.Undefined), self.raw, I32(0))
        return Value(self.builder, one).shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], second: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `second`."""
        mask = vector(I32, len(indices))(list(indices))
        return Value(
            self.builder, self.builder.shuffle_vector(self.raw, (self if second is None else second).raw, mask)
        )

    def lane(self, index: "Value | int") -> "Value":
        return Value(
            self.builder, self.builder.extract_element(self.raw, I32(index) if isinstance(index, int) else index.raw)
        )

    def with_lane(self, index: int, scalar: "Value") -> "Value":
        return Value(self.builder, self.builder.insert_element(self.raw, scalar.raw, I32(index)))

    def bitcast(self, element: Type) -> "Value":
        """Reinterpret the bits. A vector's lane count changes with the element's width."""
        target = vector(element, self.lanes * _width(self.element) // _width(element)) if self.lanes else element
        return Value(self.builder, self.builder.bitcast(self.raw, target))

    def to(self, element: Type, *, signed: bool = True) -> "Value":
        """Convert to another element type. Floats don't convert to integers."""
        wider = _width(element) > _width(self.element)
        if self.is_float:
            emit = self.builder.fpext if wider else self.builder.fptrunc
        elif element in (F32, F64):
            emit = self.builder.sitofp
        else:
            emit = (self.builder.sext if signed else self.builder.zext) if wider else self.builder.trunc
        return Value(self.builder, emit(self.raw, self.type_with(element)))

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        """This value in the lanes where `condition` holds, and `otherwise` in the rest."""
        return Value(self.builder, self.builder.select(condition.raw, self.raw, self.coerce(otherwise).raw))

    def at_least(self, other: Operand) -> "Value":
        """The maximum. A NaN in this value propagates."""
        return self.coerce(other).where(self < other, self)

    def at_most(self, other: Operand) -> "Value":
        """The minimum. A NaN in this value propagates."""
        return self.coerce(other).where(self > other, self)


def concat(parts: Sequence[Value]) -> Value:
    """Concatenate vectors of one type. Their count must be a power of two."""
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _width(element: Type) -> int:
    return 16 if element == F16 else 32 if element == F32 else 64 if element == F64 else int(element.width)


@dataclass(frozen=True)
class Variable:
    """A value that changes in a loop. LLVM keeps it in a register where it can."""

    builder: Any
    slot: Any

    def get(self) -> Value:
        return Value(self.builder, self.builder.load(self.slot))

    def set(self, value: Value) -> None:
        self.builder.store(value.raw, self.slot)


class Code:
    """Emits the body of one function that takes int64 arguments and returns nothing."""

    def __init__(self, module: Any, name: str, arguments: int) -> None:
        self._function = ir.Function(module, ir.FunctionType(VOID, [I64] * arguments), name)
        self._function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self._function.append_basic_block())
        self._body = self._function.append_basic_block()
        self.builder = ir.IRBuilder(self._body)
        self.arguments = [Value(self.builder, argument) for argument in self._function.args]

    def finish(self) -> None:
        self._entry.branch(self._body)
        self.builder.ret_void()

    def constant(self, value: float | Sequence[float], element: Type = I64, lanes: int = 0) -> Value:
        if isinstance(value, Sequence):
            return Value(self.builder, vector(element, len(value))(list(value)))
        return self.constant([value] * lanes, element) if lanes else Value(self.builder, element(value))

    def integer(self, value: "Value | int") -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def variable(self, initial: "Value | int") -> Variable:
        value = self.integer(initial)
        variable = Variable(self.builder, self._entry.alloca(value.type))
        variable.set(value)
        return variable

    def scratch(self, size: int) -> Value:
        """The address of `size` bytes on this thread's stack, aligned to a cache line."""
        slot = self._entry.alloca(ir.ArrayType(I8, size))
        slot.align = 64
        return Value(self.builder, self._entry.ptrtoint(slot, I64))

    def table(self, name: str, data: bytes) -> Value:
        """The address of constant bytes, which are stored with the kernel."""
        module, kind = self.builder.module, ir.ArrayType(I8, len(data))
        if name not in module.globals:
            table = ir.GlobalVariable(module, kind, name)
            table.initializer, table.global_constant = kind(bytearray(data)), True
            table.linkage, table.align = "private", 64
        return Value(self.builder, self._entry.ptrtoint(module.globals[name], I64))

    def pointer(self, address: Value, element: Type = I8) -> Any:
        return self.builder.inttoptr(address.raw, element.as_pointer())

    def load(self, address: Value, element: Type = I64, lanes: int = 0) -> Value:
        kind = vector(element, lanes) if lanes else element
        return Value(self.builder, self.builder.load(self.pointer(address, kind), align=1))

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.raw, self.pointer(address, value.type), align=1)

    def load_index(self, table: Value, position: "Value | int") -> Value:
        """table[position] of an int32 array, widened to int64."""
        return self.load(table + position * 4, I32).to(I64)

    def load_struct(self, address: Value, kind: Callable[..., Struct]) -> Struct:
        """Load a named tuple whose fields lie at `address` as consecutive int64."""
        return kind(*(self.load(address + 8 * index) for index in range(len(kind._fields))))  # type: ignore[attr-defined]

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        module, signature = self.builder.module, ir.FunctionType(result, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self.builder, self.builder.call(function, [argument.raw for argument in arguments]))

    def assembly(self, text: str, constraints: str, results: Sequence[Type], *arguments: Value) -> Value:
        """Inline assembly that reads memory and keeps its place. Gives its first result; the others are temporaries."""
        signature = ir.FunctionType(ir.LiteralStructType(results), [argument.type for argument in arguments])
        raw = [argument.raw for argument in arguments]
        values = self.builder.asm(signature, text, constraints + ",~{memory}", raw, side_effect=True)
        return Value(self.builder, self.builder.extract_value(values, 0))

    def call(self, function: Value, *arguments: "Value | int") -> None:
        """Call the function at an address."""
        self.call_for(VOID, function, *arguments)

    def call_for(self, result: Type, function: Value, *arguments: "Value | int") -> Value:
        pointer = self.pointer(function, ir.FunctionType(result, [I64] * len(arguments)))
        return Value(self.builder, self.builder.call(pointer, [self.integer(argument).raw for argument in arguments]))

    def prefetch(self, address: Value, *, level: int = 1) -> None:
        """Into the L1 cache or the L2."""
        read, locality, data = (self.constant(flag, I32) for flag in (0, 4 - level, 1))
        self.intrinsic("llvm.prefetch.p0", VOID, Value(self.builder, self.pointer(address)), read, locality, data)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def loop(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It yields a function that breaks out when a condition holds."""
        top, after = self._function.append_basic_block(), self._function.append_basic_block()

        def break_if(condition: Value) -> None:
            rest = self._function.append_basic_block()
            self.builder.cbranch(condition.raw, after, rest)
            self.builder.position_at_end(rest)

        self.builder.branch(top)
        self.builder.position_at_end(top)
        yield break_if
        self.builder.branch(top)
        self.builder.position_at_end(after)

    def range(self, start: "Value | int", stop: "Value | int", step: int = 1) -> Iterator[Value]:
        """Emit the `for` body once, as a run-time loop."""
        index = self.variable(start)
        with self.loop() as break_if:
            current = index.get()
            break_if(current >= stop)
            yield current
            index.set(current + step)

    def switch(self, value: Value, choices: Sequence[int]) -> Iterator[int]:
        """Emit the `for` body once for each choice. At run time only the one equal to `value` runs, if any."""
        after = self._function.append_basic_block()
        switch = self.builder.switch(value.raw, after)
        for choice in choices:
            block = self._function.append_basic_block()
            switch.add_case(I64(choice), block)
            self.builder.position_at_end(block)
            yield choice
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def load_acquire(self, address: Value) -> Value:
        return Value(self.builder, self.builder.load_atomic(self.pointer(address, I64), "acquire", 8))

    def store_release(self, address: Value, value: "Value | int") -> None:
        self.builder.store_atomic(self.integer(value).raw, self.pointer(address, I64), "release", 8)

    def fetch_add(self, address: Value, amount: Value) -> Value:
        return Value(self.builder, self.builder.atomic_rmw("add", self.pointer(address, I64), amount.raw, "acq_rel"))

    def compare_and_swap(self, address: Value, expected: Value, new: Value) -> Value:
        """Whether the swap happened."""
        pair = self.builder.cmpxchg(self.pointer(address, I64), expected.raw, new.raw, "acq_rel", "acquire")
        return Value(self.builder, self.builder.extract_value(pair, 1))
