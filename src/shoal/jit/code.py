"""Values and control flow for kernels, written out as LLVM IR.

A kernel is a Python function that runs once, to emit its own IR. Its `Value`s stand for registers, so `a + b` emits an
instruction. Python's own loops and conditions unroll and specialise the kernel; `Code.range` and `Code.when` emit
run-time ones. Addresses and scalar integers are int64. Float instructions carry no fast-math flags, so LLVM never
reorders or fuses them.

The IR is written as text. Building it with `llvmlite.ir` takes longer than LLVM needs to compile it.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import TypeAlias, TypeVar

Operand: TypeAlias = "Value | int | float"
Struct = TypeVar("Struct")


@dataclass(frozen=True, eq=False, slots=True)
class Type:
    """An LLVM type. Each has one instance, so compare them with `is`."""

    name: str
    width: int = 0  # of one element, in bits
    is_float: bool = False
    lanes: int = 0  # 0 for a scalar
    element: "Type | None" = None  # of a vector


I1, I8, I16, I32, I64 = (Type(f"i{bits}", bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = Type("half", 16, True), Type("float", 32, True), Type("double", 64, True)
POINTER, VOID = Type("ptr"), Type("void")


@cache
def vector(element: Type, lanes: int) -> Type:
    """The type of a vector, or `element` itself if `lanes` is 0."""
    return Type(f"<{lanes} x {element.name}>", element.width, element.is_float, lanes, element) if lanes else element


def _literal(element: Type, number: float) -> str:
    """LLVM reads a float as the hexadecimal bits of a double, which must be exact in the float's own type."""
    if not element.is_float:
        return f"{number:d}"
    code = {16: "e", 32: "f", 64: "d"}[element.width]
    (rounded,) = struct.unpack(code, struct.pack(code, number))
    return f"0x{struct.pack('>d', rounded).hex()}"


@cache
def _shuffle_mask(indices: tuple[int, ...]) -> str:
    lanes = f"<{', '.join(f'i32 {index}' for index in indices)}>" if any(indices) else "zeroinitializer"
    return f"<{len(indices)} x i32> {lanes}"


def _arithmetic(
    on_integers: str, on_floats: str = "", *, reverse: bool = False
) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        left, right = (self.coerce(other), self) if reverse else (self, self.coerce(other))
        return self.code.emit(self.type, f"{on_floats if self.type.is_float else on_integers} {left}, {right.name}")

    return method


def _comparison(on_integers: str, on_floats: str) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        compare = f"fcmp {on_floats}" if self.type.is_float else f"icmp {on_integers}"
        return self.code.emit(vector(I1, self.lanes), f"{compare} {self}, {self.coerce(other).name}")

    return method


@dataclass(eq=False, slots=True)
class Value:
    """A scalar or a vector. Division and `>>` treat integers as unsigned; comparisons treat them as signed."""

    code: "Code"
    type: Type
    name: str  # a register's, or a constant's text

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reverse=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", reverse=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equals, differs = _comparison("eq", "oeq"), _comparison("ne", "one")

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at run time, so Python can't branch on it; use Code.when")

    def __str__(self) -> str:
        """The value as an instruction's operand."""
        return f"{self.type.name} {self.name}"

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return self.type.lanes

    @property
    def element(self) -> Type:
        return self.type.element or self.type

    def coerce(self, other: Operand) -> "Value":
        """`other` in this value's shape: a number becomes a constant, and a scalar fills every lane."""
        if not isinstance(other, Value):
            return self.code.constant(other, self.element, self.lanes)
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def splat(self, lanes: int) -> "Value":
        single = vector(self.type, 1)
        return self.code.emit(single, f"insertelement {single.name} undef, {self}, i32 0").shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], second: "Value | None" = None) -> "Value":
        """A vector of the given lanes. Those of `second` are numbered after this vector's."""
        operands = f"{self}, {self if second is None else second}, {_shuffle_mask(tuple(indices))}"
        return self.code.emit(vector(self.element, len(indices)), f"shufflevector {operands}")

    def lane(self, index: "Value | int") -> "Value":
        position = self.code.constant(index, I32) if isinstance(index, int) else index
        return self.code.emit(self.element, f"extractelement {self}, {position}")

    def with_lane(self, index: int, scalar: "Value") -> "Value":
        return self.code.emit(self.type, f"insertelement {self}, {scalar}, i32 {index}")

    def bitcast(self, element: Type) -> "Value":
        """Reinterpret the bits. A vector's lane count changes with the element's width."""
        return self._cast("bitcast", vector(element, self.lanes * self.type.width // element.width))

    def to(self, element: Type, *, signed: bool = True) -> "Value":
        """Convert to another element type. Floats don't convert to integers."""
        is_wider = element.width > self.type.width
        if self.type.is_float:
            conversion = "fpext" if is_wider else "fptrunc"
        elif element.is_float:
            conversion = "sitofp"
        elif is_wider:
            conversion = "sext" if signed else "zext"
        else:
            conversion = "trunc"
        return self._cast(conversion, vector(element, self.lanes))

    def pointer(self) -> "Value":
        """This address as an LLVM pointer."""
        return self._cast("inttoptr", POINTER)

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        """This value in the lanes where `condition` holds, and `otherwise` in the rest."""
        return self.code.emit(self.type, f"select {condition}, {self}, {self.coerce(otherwise)}")

    def at_least(self, other: Operand) -> "Value":
        """The maximum. A NaN in this value propagates."""
        return self.coerce(other).where(self < other, self)

    def at_most(self, other: Operand) -> "Value":
        """The minimum. A NaN in this value propagates."""
        return self.coerce(other).where(self > other, self)

    def _cast(self, conversion: str, target: Type) -> "Value":
        return self if target is self.type else self.code.emit(target, f"{conversion} {self} to {target.name}")


def concat(parts: Sequence[Value]) -> Value:
    """Concatenate vectors of one type. Their count must be a power of two."""
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


@dataclass(frozen=True)
class Variable:
    """A value that changes in a loop. LLVM keeps it in a register where it can."""

    type: Type
    slot: Value  # a pointer into the stack

    def get(self) -> Value:
        return self.slot.code.emit(self.type, f"load {self.type.name}, {self.slot}")

    def set(self, value: Value) -> None:
        if value.type is not self.type:
            raise TypeError(f"a variable of {self.type.name} can't hold {value.type.name}")
        self.slot.code.emit(VOID, f"store {value}, {self.slot}")


class Code:
    """Emits one function that takes int64 arguments and returns nothing."""

    def __init__(self, name: str, arguments: int) -> None:
        self._name, self._registers = name, count()
        self._globals: dict[str, str] = {}  # the declarations of intrinsics and tables, by name
        self._blocks: list[list[str]] = []  # the lines of each basic block. Block n has the label bn.
        self._entry = self._new_block()  # reserves the stack, and then goes on to block 1
        self._current = self._new_block()
        self.arguments = [Value(self, I64, f"%a{index}") for index in range(arguments)]

    def finish(self) -> str:
        """End the function, and return the IR of a module that holds it."""
        self.emit(VOID, "ret void")
        self.emit(VOID, "br label %b1", self._entry)
        header = f'define void @"{self._name}"({_listed(self.arguments)}) nounwind {{'
        text = "\n".join([header, *("\n".join(block) for block in self._blocks), "}", *self._globals.values()])
        self._blocks.clear()  # this object is in a reference cycle, so it outlives the compilation
        return text

    def emit(self, result: Type, instruction: str, block: int | None = None) -> Value:
        """Append an instruction to the current block, or to `block`, and return its result."""
        register = f"%v{next(self._registers)}"
        line = instruction if result is VOID else f"{register} = {instruction}"
        self._blocks[self._current if block is None else block].append(line)
        return Value(self, result, register)

    def constant(self, value: float | Sequence[float], element: Type = I64, lanes: int = 0) -> Value:
        """A scalar, a vector with one value in all its `lanes`, or a vector of a sequence's values."""
        if isinstance(value, Sequence):
            items = _listed(f"{element.name} {_literal(element, item)}" for item in value)
            return Value(self, vector(element, len(value)), f"<{items}>")
        text = _literal(element, value)
        return Value(self, vector(element, lanes), f"splat ({element.name} {text})" if lanes else text)

    def integer(self, value: "Value | int") -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def variable(self, initial: "Value | int") -> Variable:
        value = self.integer(initial)
        variable = Variable(value.type, self.emit(POINTER, f"alloca {value.type.name}", self._entry))
        variable.set(value)
        return variable

    def scratch(self, size: int) -> Value:
        """The address of `size` bytes on this thread's stack, aligned to a cache line."""
        slot = self.emit(POINTER, f"alloca [{size} x i8], align 64", self._entry)
        return self.emit(I64, f"ptrtoint {slot} to i64", self._entry)

    def table(self, name: str, data: bytes) -> Value:
        """The address of constant bytes, which are stored with the kernel."""
        escaped = "\\" + data.hex("\\")
        self._globals[name] = f'@{name} = private constant [{len(data)} x i8] c"{escaped}", align 64'
        return self.emit(I64, f"ptrtoint ptr @{name} to i64", self._entry)

    def load(self, address: Value, element: Type = I64, lanes: int = 0) -> Value:
        kind = vector(element, lanes)
        return self.emit(kind, f"load {kind.name}, {address.pointer()}, align 1")

    def store(self, address: Value, value: Value) -> None:
        self.emit(VOID, f"store {value}, {address.pointer()}, align 1")

    def load_index(self, table: Value, position: "Value | int") -> Value:
        """table[position] of an int32 array, widened to int64."""
        return self.load(table + position * 4, I32).to(I64)

    def load_struct(self, address: Value, kind: Callable[..., Struct]) -> Struct:
        """Load a named tuple whose fields lie at `address` as consecutive int64."""
        return kind(*(self.load(address + 8 * index) for index in range(len(kind._fields))))  # type: ignore[attr-defined]

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        if name not in self._globals:
            self._globals[name] = f"declare {result.name} @{name}({_listed(each.type.name for each in arguments)})"
        return self.emit(result, f"call {result.name} @{name}({_listed(arguments)})")

    def assembly(self, text: str, constraints: str, results: Sequence[Type], *arguments: Value) -> Value:
        """Inline assembly that reads memory and is never moved. Returns its first result; the rest are temporaries."""
        kind = Type(f"{{{_listed(result.name for result in results)}}}")
        assembly = f'asm sideeffect "{text}", "{constraints},~{{memory}}"'
        values = self.emit(kind, f"call {kind.name} {assembly}({_listed(arguments)})")
        return self.emit(results[0], f"extractvalue {values}, 0")

    def call(self, function: Value, *arguments: "Value | int") -> None:
        """Call the function at an address."""
        self.call_for(VOID, function, *arguments)

    def call_for(self, result: Type, function: Value, *arguments: "Value | int") -> Value:
        """Call the function at an address, and return its result."""
        callee = function.pointer().name
        return self.emit(result, f"call {result.name} {callee}({_listed(map(self.integer, arguments))})")

    def prefetch(self, address: Value, *, level: int = 1) -> None:
        """Prefetch a line into the L1 or the L2 cache."""
        read, locality, data = (self.constant(flag, I32) for flag in (0, 4 - level, 1))
        self.intrinsic("llvm.prefetch.p0", VOID, address.pointer(), read, locality, data)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Emit the `with` body so that it runs only if a condition holds."""
        body, after = self._new_block(), self._new_block()
        self._end_block(f"br {condition}, label %b{body}, label %b{after}", body)
        yield
        self._end_block(f"br label %b{after}", after)

    @contextmanager
    def loop(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It yields a function that breaks out when a condition holds."""
        top, after = self._new_block(), self._new_block()

        def break_if(condition: Value) -> None:
            rest = self._new_block()
            self._end_block(f"br {condition}, label %b{after}, label %b{rest}", rest)

        self._end_block(f"br label %b{top}", top)
        yield break_if
        self._end_block(f"br label %b{top}", after)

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
        origin, after, cases = self._current, self._new_block(), []
        for choice in choices:
            self._current = self._new_block()
            cases.append(f"i64 {choice}, label %b{self._current}")
            yield choice
            self.emit(VOID, f"br label %b{after}")
        self._current = origin
        self._end_block(f"switch {value}, label %b{after} [{' '.join(cases)}]", after)

    def load_acquire(self, address: Value) -> Value:
        return self.emit(I64, f"load atomic i64, {address.pointer()} acquire, align 8")

    def store_release(self, address: Value, value: "Value | int") -> None:
        self.emit(VOID, f"store atomic {self.integer(value)}, {address.pointer()} release, align 8")

    def fetch_add(self, address: Value, amount: Value) -> Value:
        return self.emit(I64, f"atomicrmw add {address.pointer()}, {amount} acq_rel")

    def compare_and_swap(self, address: Value, expected: Value, new: Value) -> Value:
        """Returns whether the swap happened."""
        pair = self.emit(Type("{i64, i1}"), f"cmpxchg {address.pointer()}, {expected}, {new} acq_rel acquire")
        return self.emit(I1, f"extractvalue {pair}, 1")

    def _new_block(self) -> int:
        self._blocks.append([f"b{len(self._blocks)}:"])
        return len(self._blocks) - 1

    def _end_block(self, branch: str, next_block: int) -> None:
        """End the current block with a branch, and go on emitting in another."""
        self.emit(VOID, branch)
        self._current = next_block


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
