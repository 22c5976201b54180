"""The pass that moves a warp's arrays from scratch memory to registers, and then inserts the barriers.

In a lane-strided loop, entry i belongs to lane i % 32. An array that every statement accesses only at that entry needs
no shared memory and no barrier: each lane keeps its own entries in a few registers, its *slots*. Registers cannot be
indexed dynamically, so all loops that access such an array must be unrolled.
"""

import math
import re
from collections.abc import Iterator

from pmjax.engines.kernel.statements import (
    BARRIER,
    CodeBlock,
    LaneLoop,
    Loop,
    ScratchArray,
    Statement,
    find_variable_names,
)

WARP_SIZE = 32
MAX_LANE_ARRAY_BYTES = 2**10  # 8 registers in each lane

_MAX_SLOT_COUNT = 8
_MAX_UNROLLED_ITERATIONS = 32  # slots × the iterations of nested loops

_ARRAY_ACCESS = re.compile(r"\b([a-z]\w*_\d+)\b(?:\[(\w+)\])?")  # the name, and the subscript if it is one token


def assign_lane_arrays(code: CodeBlock) -> None:
    """Rewrite `code` in place. Afterwards each `LaneLoop` that writes to memory is between two barriers."""
    _rewrite_block(code, _find_lane_arrays(code))


def _walk_statements(block: CodeBlock, loop: LaneLoop | None = None) -> Iterator[tuple[Statement, LaneLoop | None]]:
    """Yield each statement at any depth, with the lane-strided loop that encloses it."""
    for statement in block.statements:
        yield statement, loop
        if isinstance(statement, CodeBlock):
            yield from _walk_statements(statement, statement if isinstance(statement, LaneLoop) else loop)


def _can_unroll(loop: LaneLoop) -> bool:
    slot_count = math.ceil(loop.count / WARP_SIZE)
    nested_iterations = sum(inner.count for inner, _ in _walk_statements(loop) if isinstance(inner, Loop))
    is_short = slot_count <= _MAX_SLOT_COUNT and slot_count * nested_iterations <= _MAX_UNROLLED_ITERATIONS
    return slot_count == 1 or is_short


def _find_lane_arrays(code: CodeBlock) -> set[str]:
    """Return the names of the small scratch arrays of which each lane accesses only its own entries."""
    sizes: dict[str, int] = {}
    for statement, loop in _walk_statements(code):
        if isinstance(statement, ScratchArray):
            if statement.byte_count <= MAX_LANE_ARRAY_BYTES:
                sizes[statement.name] = statement.size
            continue
        text = statement.header if isinstance(statement, CodeBlock) else statement
        for name, subscript in _ARRAY_ACCESS.findall(text):
            is_own_entry = loop and (subscript, sizes.get(name)) == (loop.counter, loop.count) and _can_unroll(loop)
            if not is_own_entry:
                sizes.pop(name, None)
    return set(sizes)


def _rewrite_block(block: CodeBlock, lane_arrays: set[str]) -> None:
    def index_by_slot(access: re.Match[str]) -> str:
        return f"{access[1]}[slot]" if access[1] in lane_arrays else access[0]

    statements: list[Statement] = []
    for statement in block.statements:
        if isinstance(statement, str):
            statements.append(_ARRAY_ACCESS.sub(index_by_slot, statement))
        elif isinstance(statement, ScratchArray):
            declaration = f"{statement.c_type} {statement.name}[SLOT_COUNT({statement.size})];"
            statements.append(declaration if statement.name in lane_arrays else statement)
        else:
            statement.header = _ARRAY_ACCESS.sub(index_by_slot, statement.header)
            _rewrite_block(statement, lane_arrays)
            statements += _rewrite_loop(statement, lane_arrays) if isinstance(statement, LaneLoop) else [statement]
    previous_statements = [None, *statements]
    block.statements = [
        statement
        for statement, previous in zip(statements, previous_statements, strict=False)
        if not statement == previous == BARRIER
    ]


def _rewrite_loop(loop: LaneLoop, lane_arrays: set[str]) -> list[Statement]:
    """Set the macro of `loop`, and return it with the barriers that it needs."""
    if loop.target in lane_arrays:
        loop.header = f"LANE_SLOTS({loop.counter}, {loop.count})"
        return [loop]
    if loop.count <= 2 * WARP_SIZE or not lane_arrays.isdisjoint(find_variable_names(loop)):
        loop.header = f"LANE_UNROLLED({loop.counter}, {loop.count})"
    return [BARRIER, loop, BARRIER] if loop.writes_array else [loop]
