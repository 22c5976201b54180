"""Assembly of a program's kernel source from the C templates and the generated code."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from importlib.resources import files

from pmjax.engines.interface import Program
from pmjax.engines.kernel.expressions import INT32
from pmjax.engines.kernel.generator import CodeGenerator, ExecutionScope
from pmjax.engines.kernel.hoisting import HoistedConstants
from pmjax.engines.kernel.lane_arrays import assign_lane_arrays
from pmjax.engines.kernel.resident_state import find_resident_state
from pmjax.engines.kernel.rules import RULES
from pmjax.engines.kernel.statements import CodeBlock
from pmjax.engines.kernel.tensors import Struct, Tensor

MAX_SHARED_MEMORY_BYTES = 48 * 2**10  # every CUDA device gives a thread block this much without an opt-in

_HEADERS = "platform.h", "numbers.h", "linalg.h"
_SHARED_BYTES_PER_PROCESSOR = 228 * 2**10  # on an H100
_RESERVED_SHARED_BYTES = 2**10  # by CUDA, for each thread block
_MAX_SMALL_RUN_BYTES = 3 * 2**10  # of state and scratch; such a run fits the 64 registers of 32 resident warps
_MAX_THREAD_STATEMENTS = 12_000  # after unrolling; more take too long to compile
_MAX_THREAD_ARRAY_SIZE = 1024
_MAX_THREAD_TABLE_BYTES = 2**13  # unrolled code loads these entry by entry
_MAX_THREAD_STATE_BYTES = 200 * 4  # a thread has 255 registers
_MAX_SPILLED_STATE_BYTES = 3 * 2**10  # with a warp-cooperative rare loop, spilling is faster than the warp scope


class Kernel:
    """A program's kernel source for one execution scope, and the structs of its arguments.

    Attributes:
        scratch_bytes: the scratch memory that each warp needs. The thread scope needs some only for a warp-cooperative
            rare loop.
        has_warp_loop: whether the thread scope executes a rare loop with the whole warp.
        fits_thread: whether the code is short enough, and the state small enough, for the thread scope.
    """

    def __init__(self, program: Program, scope: ExecutionScope) -> None:
        self.program = program
        self.scope = scope
        self.hoisted = HoistedConstants(program)
        self.state = Struct("State", "state->")
        self.totals = Struct("Totals", "totals->")
        self.snapshot = Struct("Snapshot", "snapshot->")
        self.script_row = Struct("ScriptRow", "script_row->")
        self.per_run_script_row = Struct("PerRunScriptRow", "per_run_script_row->")

        generator = CodeGenerator(RULES, self.hoisted, scope)
        sections = self._generate_sections(generator)
        self.scratch_bytes = generator.code.allocate_scratch()
        self.has_warp_loop = generator.has_warp_loop
        self._resident_bytes = sum(x.size * x.dtype.itemsize for x in generator.in_place_outputs.values())
        max_state_bytes = _MAX_SPILLED_STATE_BYTES if self.has_warp_loop else _MAX_THREAD_STATE_BYTES
        self.fits_thread = (
            generator.unrolled_statement_count <= _MAX_THREAD_STATEMENTS
            and generator.max_local_array_size <= _MAX_THREAD_ARRAY_SIZE
            and self.hoisted.overflow_bytes <= _MAX_THREAD_TABLE_BYTES
            and self.state.dtype.itemsize - self._resident_bytes <= max_state_bytes
        )
        self.source = self._assemble_source(sections)

    @property
    def global_scratch_bytes(self) -> int:
        """The global memory that each warp needs: its scratch memory, if that is too large for shared memory."""
        return self.scratch_bytes if self.scratch_bytes > MAX_SHARED_MEMORY_BYTES else 0

    @property
    def resident_warp_count(self) -> int:
        """How many warps a multiprocessor should hold at once. Its 2¹⁶ registers are divided among them.

        A thread that keeps its state in registers gets all 255. Warp-cooperative code and reads of the state from
        memory have a latency that only other warps can hide.
        """
        if self.scope == "Thread" and not self._resident_bytes:
            return 1
        is_small = self.scope == "Warp" and self.state.dtype.itemsize + self.scratch_bytes <= _MAX_SMALL_RUN_BYTES
        shared_bytes = self.scratch_bytes - self.global_scratch_bytes + _RESERVED_SHARED_BYTES
        return min(32 if is_small else 16, _SHARED_BYTES_PER_PROCESSOR // shared_bytes)

    def get_max_runs(self, warp_size: int) -> int:
        """Return how many runs a warp of `warp_size` lanes can execute at once."""
        return warp_size if self.scope == "Thread" else 1

    def _generate_sections(self, generator: CodeGenerator) -> dict[str, CodeBlock]:
        """Return the code for each `$placeholder` in the body of the kernel in `play.cu`."""
        program = self.program

        def write_outputs(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
            with generator.open_block("if (is_leader)") if self.scope == "Thread" else nullcontext():
                for target, value in zip(targets, values, strict=True):
                    if target is not value:
                        generator.emit_copy(target, value)

        constants = [generator.read_hoisted(value) for value in program.prepare.outputs]
        saved_state = [self.state.add_member(value) for value in program.start.outputs]
        if self.scope == "Thread":
            resident_indices, generator.stale_values = find_resident_state(program)
            generator.in_place_outputs = {value: saved_state[index] for value, index in resident_indices.items()}
        resident_arrays = set(generator.in_place_outputs.values())
        state = [x if x in resident_arrays else generator.declare_variable(x.shape, x.dtype) for x in saved_state]
        counters = [Tensor.full((), INT32, "t"), Tensor.full((), INT32, "run")]
        script_row = [
            (self.per_run_script_row if varies else self.script_row).add_member(value)
            for value, varies in zip(program.script_inputs, program.script_varies, strict=True)
        ]
        declaration_count = len(generator.code.statements)
        sections = {}
        # The round is generated first, so that its constants have priority for the kernel's arguments.
        with generator.open_block("round") as sections["round"]:
            next_state = generator.evaluate(program.round, constants + state + counters + script_row)
            generator.emit_assignments(state, next_state)
        with generator.open_block("start") as sections["start"]:
            for variable, value in zip(state, generator.evaluate(program.start, constants), strict=True):
                with generator.open_block("if (is_leader)") if variable in resident_arrays else nullcontext():
                    generator.emit_copy(variable, value)
            generator.emit_barrier()
        with generator.open_block("load") as sections["load"]:
            generator.emit_assignments(state, saved_state)
        with generator.open_block("snapshot") as sections["snapshot"]:
            snapshot = generator.evaluate(program.snapshot, constants + state)
            write_outputs([self.snapshot.add_member(value) for value in program.snapshot.outputs], snapshot)
        with generator.open_block("finish") as sections["finish"]:
            totals = generator.evaluate(program.totals, constants + state)
            saved_totals = [self.totals.add_member(value) for value in program.totals.outputs]
            write_outputs(saved_totals + saved_state, totals + state)
        assign_lane_arrays(generator.code)
        sections["declare"] = CodeBlock("", generator.code.statements[:declaration_count])
        return sections

    def _declare_scratch(self) -> list[str]:
        if self.global_scratch_bytes:
            return [f"char* const scratch = global_scratch + i64(blockIdx.x) * {self.scratch_bytes};"]
        if self.scratch_bytes:
            return [f"__shared__ double shared[{self.scratch_bytes // 8}];", "char* const scratch = (char*)shared;"]
        return []

    def _assemble_source(self, sections: dict[str, CodeBlock]) -> str:
        structs = (
            *(self.hoisted.constants, self.hoisted.tables, self.hoisted.per_run),
            *(self.script_row, self.per_run_script_row, self.state, self.snapshot, self.totals),
        )
        lines_by_placeholder = {name: list(code.format_body()) for name, code in sections.items()}
        lines_by_placeholder["structs"] = [struct.declaration for struct in structs]
        lines_by_placeholder["scratch"] = self._declare_scratch()

        def fill_placeholder(match: re.Match[str]) -> str:
            indentation, name = match.groups()
            return "".join(f"{indentation}{line}\n" for line in lines_by_placeholder[name])

        *headers, template = ((files(__package__) / "c" / name).read_text("utf-8") for name in (*_HEADERS, "play.cu"))
        title = f"// Generated by pmjax, with one {self.scope.lower()} per run.\n"
        occupancy = f"#define MIN_RESIDENT_WARPS {self.resident_warp_count}  // per multiprocessor\n"
        return "\n".join([title, occupancy, *headers, re.sub(r"( *)\$(\w+)\n", fill_placeholder, template)])


@lru_cache(maxsize=64)
def generate_kernel(program: Program) -> Kernel:
    """Return the kernel in the thread scope if it fits, else in the warp scope. May raise UnsupportedPrimitiveError."""
    kernel = Kernel(program, "Thread")
    return kernel if kernel.fits_thread else Kernel(program, "Warp")
