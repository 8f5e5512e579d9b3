"""Writes LLVM IR through values that behave like short NumPy arrays.

Nothing here carries a fast-math flag, so LLVM may neither contract nor reorder the arithmetic.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

BOOL, BYTE, INT32, INT64, FLOAT64 = (np.dtype(code) for code in ("?", "u1", "i4", "i8", "f8"))
SCALAR = 0
"""The width of a value that is no vector, such as an address or a counter."""

_FLOAT_PREDICATES = {"lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge", "eq": "oeq", "ne": "une"}


def is_representable(dtype: np.dtype) -> bool:
    return dtype.isnative and (dtype.kind in "biu" or dtype.char in "fd")


def _type(dtype: np.dtype, width: int) -> str:
    element = {"?": "i1", "f": "float", "d": "double"}.get(dtype.char, f"i{8 * dtype.itemsize}")
    return f"<{width} x {element}>" if width else element


class Code:
    """The body of one function."""

    def __init__(self) -> None:
        self.lines = ["entry:"]
        self.declarations: dict[str, None] = {}
        self._block = "entry"
        self._names = 0

    def source(self) -> str:
        """The IR of `void kernel(table, addresses)`."""
        head = "define void @kernel(i64 %table, i64 %addresses) nounwind {"
        return "\n".join([*self.declarations, head, *self.lines, "ret void", "}"])

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def _enter(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block

    def emit(self, instruction: str) -> str:
        name = f"%{self._name()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: np.dtype, width: int) -> Lanes:
        return Lanes(self, self.emit(instruction), dtype, width)

    def constant(self, number: Any, dtype: np.dtype, width: int) -> Lanes:
        literal = "0x" + struct.pack(">d", dtype.type(number)).hex() if dtype.kind == "f" else str(int(number))
        return Lanes(self, f"splat ({_type(dtype, SCALAR)} {literal})" if width else literal, dtype, width)

    def pack(self, scalars: Sequence[Lanes]) -> Lanes:
        vector = Lanes(self, "poison", scalars[0].dtype, len(scalars))
        for lane, scalar in enumerate(scalars):
            vector = vector.derive(f"insertelement {vector}, {scalar}, i32 {lane}")
        return vector

    def loop(
        self, count: Lanes, initial: Sequence[Lanes], body: Callable[[Lanes, list[Lanes]], Sequence[Lanes]]
    ) -> list[Lanes]:
        """Runs `body(counter, carried)` `count` times, at least once, and returns what it last gave."""
        before, head, after = self._block, self._name(), self._name()
        self.lines.append(f"br label %{head}")
        self._enter(head)
        phis_at = len(self.lines)
        first = [count.like(0), *initial]
        counter, *carried = phis = [Lanes(self, f"%{self._name()}", x.dtype, x.width) for x in first]
        results = list(body(counter, carried))
        following = counter + 1
        self.lines.append(f"br {following < count}, label %{head}, label %{after}")
        self.lines[phis_at:phis_at] = [
            f"{phi.name} = phi {phi.type} [{start.name}, %{before}], [{end.name}, %{self._block}]"
            for phi, start, end in zip(phis, first, [following, *results], strict=True)
        ]
        self._enter(after)
        return results

    def branch(self, condition: Lanes, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        first, second, after = self._name(), self._name(), self._name()
        self.lines.append(f"br {condition}, label %{first}, label %{second}")
        for block, write in (first, then), (second, otherwise):
            self._enter(block)
            write()
            self.lines.append(f"br label %{after}")
        self._enter(after)

    def fence(self) -> None:
        self.lines.append("fence seq_cst")

    def if_any(self, condition: Lanes, then: Callable[[], Lanes], otherwise: Callable[[], Lanes]) -> Lanes:
        """`then()` if the condition holds in some lane. The two must agree in the lanes where it does not."""
        return self.if_any_of(condition, lambda: [then()], lambda: [otherwise()])[0]

    def if_any_of(
        self, condition: Lanes, then: Callable[[], Sequence[Lanes]], otherwise: Callable[[], Sequence[Lanes]]
    ) -> list[Lanes]:
        """The same for several values."""
        rare, usual, after = self._name(), self._name(), self._name()
        mask = self.emit(f"bitcast {condition} to i{condition.width}")
        needed = self.emit(f"icmp ne i{condition.width} {mask}, 0")
        self.lines.append(f"br i1 {needed}, label %{rare}, label %{usual}")
        incoming = []
        for block, compute in (usual, otherwise), (rare, then):
            self._enter(block)
            results = compute()
            self.lines.append(f"br label %{after}")
            incoming.append([f"[{result.name}, %{self._block}]" for result in results])
        self._enter(after)
        return [x.derive(f"phi {x.type} {', '.join(sources)}") for x, *sources in zip(results, *incoming)]


@dataclass(frozen=True, eq=False)
class Lanes:
    """A vector in registers. Python numbers take the type of the vector that they meet."""

    code: Code
    name: str
    dtype: np.dtype
    width: int

    @property
    def type(self) -> str:
        return _type(self.dtype, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Operand) -> Lanes:
        return other if isinstance(other, Lanes) else self.code.constant(other, self.dtype, self.width)

    def derive(self, instruction: str, dtype: np.dtype | None = None) -> Lanes:
        return self.code.value(instruction, self.dtype if dtype is None else dtype, self.width)

    def binary(self, opcode: str, other: Operand) -> Lanes:
        return self.derive(f"{opcode} {self}, {self.like(other).name}")

    def _arithmetic(self, opcode: str, other: Operand) -> Lanes:
        return self.binary("f" + opcode if self.dtype.kind == "f" else opcode, other)

    def intrinsic(self, name: str, *others: Operand) -> Lanes:
        """Calls one of LLVM's floating-point functions."""
        arguments = [self, *map(self.like, others)]
        function = f"{self.type} @llvm.{name}.v{self.width}f{8 * self.dtype.itemsize}"
        self.code.declarations[f"declare {function}({', '.join(x.type for x in arguments)})"] = None
        return self.derive(f"call {function}({', '.join(map(str, arguments))})")

    def __add__(self, other: Operand) -> Lanes:
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Lanes:
        return self._arithmetic("sub", other)

    def __rsub__(self, other: float) -> Lanes:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Lanes:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Operand) -> Lanes:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Lanes:
        return self.like(other) / self

    def __neg__(self) -> Lanes:
        return self.derive(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Lanes:
        return self.intrinsic("fabs") if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __and__(self, other: Operand) -> Lanes:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Lanes:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Lanes:
        return self.binary("xor", other)

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Lanes:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Lanes:
        return self.binary("ashr" if self.dtype.kind == "i" else "lshr", other)

    def _compare(self, relation: str, other: Operand) -> Lanes:
        if self.dtype.kind == "f":
            test = f"fcmp {_FLOAT_PREDICATES[relation]}"
        else:
            sign = "" if relation in ("eq", "ne") else "s" if self.dtype.kind == "i" else "u"
            test = f"icmp {sign}{relation}"
        return self.derive(f"{test} {self}, {self.like(other).name}", BOOL)

    def __lt__(self, other: Operand) -> Lanes:
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> Lanes:
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> Lanes:
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> Lanes:
        return self._compare("ge", other)

    def equals(self, other: Operand) -> Lanes:
        return self._compare("eq", other)

    def differs(self, other: Operand) -> Lanes:
        return self._compare("ne", other)

    def select(self, x: Operand, y: Operand) -> Lanes:
        """`where`, for code that takes NumPy's arrays too and so cannot name it. One of the two may be a number."""
        first = y.like(x) if isinstance(y, Lanes) else x
        assert isinstance(first, Lanes)
        return where(self, first, y)

    def isnan(self) -> Lanes:
        return self.differs(self)

    def isfinite(self) -> Lanes:
        return abs(self) < np.inf

    def convert(self, opcode: str, dtype: np.dtype) -> Lanes:
        return self.derive(f"{opcode} {self} to {_type(dtype, self.width)}", dtype)

    def view(self, dtype: np.dtype) -> Lanes:
        return self.convert("bitcast", dtype)

    def bits(self) -> Lanes:
        return self.view(np.dtype(f"u{self.dtype.itemsize}"))

    def astype(self, dtype: np.dtype) -> Lanes:
        """As in C, so a float must lie in the range of the integer type that it goes to."""
        source = self.dtype
        if dtype == source:
            return self
        if dtype.kind == "b":
            return self.differs(0)
        sign = "s" if source.kind == "i" else "u"
        if source.kind == "f" and dtype.kind == "f":
            return self.convert("fpext" if dtype.itemsize > source.itemsize else "fptrunc", dtype)
        if source.kind == "f":
            return self.convert("fptosi" if dtype.kind == "i" else "fptoui", dtype)
        if dtype.kind == "f":
            return (
                where(self, self.code.constant(1, dtype, self.width), 0)
                if source == BOOL
                else self.convert(f"{sign}itofp", dtype)
            )
        if source == BOOL or dtype.itemsize > source.itemsize:
            return self.convert("sext" if sign == "s" else "zext", dtype)
        return self.convert("trunc" if dtype.itemsize < source.itemsize else "bitcast", dtype)

    def lane(self, position: int) -> Lanes:
        return self.code.value(f"extractelement {self}, i32 {position}", self.dtype, SCALAR)

    def take(self, positions: Sequence[int | None], other: Lanes | None = None) -> Lanes:
        """Positions go on into `other`, of the same type. None leaves a lane undefined."""
        mask = ", ".join(f"i32 {'poison' if at is None else at}" for at in positions)
        operands = f"{self}, {other or f'{self.type} poison'}, <{len(positions)} x i32> <{mask}>"
        return self.code.value(f"shufflevector {operands}", self.dtype, len(positions))

    def splat(self, width: int) -> Lanes:
        return self.code.pack([self]).take([0] * width)

    def load(self, dtype: np.dtype, width: int) -> Lanes:
        """Reads neighbouring elements at this address."""
        pointer = self.code.emit(f"inttoptr {self} to ptr")
        return self.code.value(f"load {_type(dtype, width)}, ptr {pointer}, align 1", dtype, width)

    def store(self, value: Lanes) -> None:
        pointer = self.code.emit(f"inttoptr {self} to ptr")
        self.code.lines.append(f"store {value}, ptr {pointer}, align 1")

    def stream(self, value: Lanes, alignment: int) -> None:
        """Stores past the caches if the address is aligned. Other threads are sure to see it only after a `fence`."""
        code, pointer = self.code, self.code.emit(f"inttoptr {self} to ptr")
        past = f"store {value}, ptr {pointer}, align {alignment}, !nontemporal !{{i32 1}}"
        code.branch((self & alignment - 1).equals(0), lambda: code.lines.append(past), lambda: self.store(value))

    def prefetch(self) -> None:
        """Asks for the line at this address, which need not be valid, to come into the second cache."""
        self.code.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        pointer = self.code.emit(f"inttoptr {self} to ptr")
        self.code.lines.append(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 2, i32 1)")


Operand = Lanes | float


def where(condition: Lanes, x: Lanes, y: Operand) -> Lanes:
    return x.derive(f"select {condition}, {x}, {x.like(y)}")


def shuffled(picks: Sequence[tuple[Lanes, int]]) -> Lanes:
    """A vector of these lanes of other vectors."""

    def part(sources: list[Lanes]) -> Lanes:
        first, *rest = sources
        if len(rest) < 2 and first.width == sources[-1].width:
            positions = [at + first.width * (x is not first) if x in sources else None for x, at in picks]
            return first if positions == list(range(first.width)) else first.take(positions, *rest)
        left, right = sources[: -(len(sources) // 2)], sources[-(len(sources) // 2) :]
        blend = [at + len(picks) * (x in right) if x in sources else None for at, (x, _) in enumerate(picks)]
        return part(left).take(blend, part(right))

    return part(list(dict.fromkeys(x for x, _ in picks)))


def fma(x: Lanes, y: Operand, z: Operand) -> Lanes:
    """`x * y + z`, rounded once."""
    return x.intrinsic("fma", y, z)


def two_sum(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded sum, and exactly what the rounding lost."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)
