"""Nested blocks of C statements, and the allocation of scratch memory to the arrays that they declare."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_GENERATED_NAME = re.compile(r"\b[a-z]\w*_\d+\b")

BARRIER = "SYNC;"

type Statement = str | ScratchArray | CodeBlock


@dataclass
class ScratchArray:
    """The declaration of an array in a warp's scratch memory."""

    name: str
    c_type: str
    size: int  # entries
    byte_count: int
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.c_type}* const {self.name} = ({self.c_type}*)(scratch + {self.offset});"


class _Lifetime(NamedTuple):
    array: ScratchArray
    start: int  # positions in the source
    end: int


@dataclass
class CodeBlock:
    """The C code `header { statements }`."""

    header: str = ""
    statements: list[Statement] = field(default_factory=list)

    def format_body(self) -> Iterator[str]:
        """Yield the source lines of `statements`, without this block's header and braces."""
        for statement in self.statements:
            if not isinstance(statement, CodeBlock):
                yield str(statement)
                continue
            body = list(statement.format_body())
            if len(body) == 1 and not body[0].startswith("if"):
                yield f"{statement.header} {body[0]}"
            else:
                yield f"{statement.header} {{"
                yield from (f"  {line}" for line in body)
                yield "}"

    def allocate_scratch(self) -> int:
        """Set each scratch array's offset by first fit, largest array first, and return the number of bytes needed."""
        lifetimes = sorted(self._find_lifetimes(itertools.count()), key=lambda lifetime: -lifetime.array.byte_count)
        for index, (array, start, end) in enumerate(lifetimes):
            overlapping = [other.array for other in lifetimes[:index] if other.start < end and start < other.end]
            for other in sorted(overlapping, key=lambda other: other.offset):
                if other.offset >= array.offset + array.byte_count:
                    break
                array.offset = max(array.offset, other.offset + other.byte_count)
        return max((array.offset + array.byte_count for array, _, _ in lifetimes), default=0)

    def _find_lifetimes(self, positions: Iterator[int]) -> list[_Lifetime]:
        """Return the lifetime of each scratch array at any depth. `positions` numbers the statements in source order.

        An array is live until the end of the last statement of its own block that refers to it, which covers every
        iteration of a nested loop.
        """
        lifetimes = []
        declarations = []
        ends: dict[str, int] = {}
        for statement in self.statements:
            if isinstance(statement, CodeBlock):
                lifetimes += statement._find_lifetimes(positions)
            elif isinstance(statement, ScratchArray):
                declarations.append((statement, next(positions)))
            ends |= dict.fromkeys(find_variable_names(statement), next(positions))
        return [_Lifetime(array, start, ends[array.name]) for array, start in declarations] + lifetimes


@dataclass(kw_only=True)
class Loop(CodeBlock):
    """A loop of the variable `counter` over `range(count)`."""

    counter: str
    count: int


@dataclass(kw_only=True)
class LaneLoop(Loop):
    """A loop whose iterations are divided among the lanes of a warp. `assign_lane_arrays` adds its barriers.

    Attributes:
        writes_array: false if it only accumulates a scalar in each lane.
        target: the name of the array that it writes, if it writes entry `counter` of that array and nothing else.
    """

    writes_array: bool = False
    target: str | None = None


def find_variable_names(statement: Statement) -> list[str]:
    """Return the names of the generated variables that `statement` declares, reads or writes."""
    if isinstance(statement, CodeBlock):
        statement = "\n".join([statement.header, *statement.format_body()])
    return _GENERATED_NAME.findall(str(statement))
