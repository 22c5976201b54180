"""Constant hoisting: JAX computes the values that no round can change, and the kernel receives them as data.

The kernel's source therefore depends on no input's value, and a learner's `setup` may use any primitive.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from pmjax.engines.graph import Node, Value
from pmjax.engines.interface import Arrays, Program
from pmjax.engines.kernel.tensors import Struct, Tensor
from pmjax.engines.lanes.interpreter import LanesInterpreter
from pmjax.util.jax_compat import get_compiler_options

_MAX_CONSTANTS_BYTES = 3500  # a kernel's arguments may take 4 KB in all
_MAX_CHUNK_RUNS = 2**12
_MAX_CHUNK_BYTES = 2**22  # of per-run inputs


class HoistedConstants:
    """The program's `prepare` graph, extended by the hoisted nodes, and the structs that pass its values to the kernel.

    Attributes:
        constants: values that all runs share, passed by value as a kernel argument.
        tables: the other values that all runs share, in global memory.
        per_run: values that differ between runs, in global memory.
        overflow_bytes: the size of the values that are in `tables` only because `constants` was full.
    """

    def __init__(self, program: Program) -> None:
        self.constants = Struct("Constants", "constants.")
        self.tables = Struct("Tables", "tables->")
        self.per_run = Struct("PerRunConstants", "per_run->")
        self.overflow_bytes = 0
        self._members: dict[Struct, dict[Value, Tensor]] = {self.constants: {}, self.tables: {}, self.per_run: {}}
        self._transposed: dict[tuple[Value, tuple[int, ...]], Value] = {}
        self._compiled_by_platform: dict[str, Callable[..., Any]] = {}
        self._inputs_vary = program.inputs_vary
        self._per_run_values = set(itertools.compress(program.prepare.inputs, program.inputs_vary))
        self._graph = copy.copy(program.prepare)
        self._graph.constants = dict(program.prepare.constants)
        self._graph.nodes = []
        for node in program.prepare.nodes:
            self._append_node(node)

    def add_constant(self, value: Value, array: Any) -> None:
        self._graph.constants[value] = array

    def hoist_node(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """Append a copy of `node` that reads the hoisted values `inputs`, and return its outputs."""
        outputs = [Value(value.aval) for value in node.outputs]
        self._append_node(replace(node, inputs=list(inputs), outputs=outputs))
        return outputs

    def get_member(self, value: Value, is_uniform_access: bool, axes: tuple[int, ...] = ()) -> Tensor:
        """Return the struct member from which the kernel reads `value`, adding it on first use.

        `is_uniform_access` says that all lanes read the same entry at once. A kernel argument then costs neither a load
        nor a register, whereas reads of different entries of it are serialised. With `axes`, the member is `value`
        transposed by that permutation.
        """
        if list(axes) != sorted(axes):
            value = self._transpose_value(value, axes)
        byte_count = value.aval.size * value.aval.dtype.itemsize
        free_bytes = _MAX_CONSTANTS_BYTES - self.constants.dtype.itemsize
        if value in self._per_run_values:
            struct = self.per_run
        elif is_uniform_access and (value in self._members[self.constants] or byte_count <= free_bytes):
            struct = self.constants
        else:
            struct = self.tables
        if value not in self._members[struct]:
            self._members[struct][value] = struct.add_member(value)
            if is_uniform_access and struct is self.tables:
                self.overflow_bytes += byte_count
        return self._members[struct][value]

    @jax.enable_x64(True)
    def compute_structs(self, inputs: Arrays, run_count: int, device: jax.Device) -> tuple[np.ndarray, ...]:
        """Return the packed `constants`, `tables` and [run_count] `per_run`. Call it after code generation."""
        if device.platform not in self._compiled_by_platform:
            function = self._evaluate_members
            if any(self._inputs_vary):
                function = jax.vmap(function, [0 if varies else None for varies in self._inputs_vary], (None, None, 0))
            options = get_compiler_options(device.platform)
            self._compiled_by_platform[device.platform] = jax.jit(function, compiler_options=options)
        evaluate = self._compiled_by_platform[device.platform]

        # The size of a chunk depends only on the program, so `run_count` affects neither rounding nor compilation.
        bytes_per_run = sum(array[0].nbytes for array in itertools.compress(inputs, self._inputs_vary))
        chunk_size = np.clip(_MAX_CHUNK_BYTES // bytes_per_run, 1, _MAX_CHUNK_RUNS) if bytes_per_run else run_count
        chunks = []
        for start in range(0, run_count, chunk_size):
            rows = np.arange(start, start + chunk_size) % run_count
            arrays = [x[rows] if varies else x for x, varies in zip(inputs, self._inputs_vary, strict=True)]
            constants, tables, per_run = evaluate(*jax.device_put(arrays, device))
            chunks.append(self.per_run.pack(per_run, chunk_size))
        per_run_structs = np.concatenate(chunks, dtype=self.per_run.dtype)[:run_count]
        return self.constants.pack(constants), self.tables.pack(tables), per_run_structs

    def _transpose_value(self, value: Value, axes: tuple[int, ...]) -> Value:
        if (value, axes) not in self._transposed:
            output = Value(value.aval.update(shape=tuple(value.aval.shape[axis] for axis in axes)))
            self._append_node(Node(lax.transpose_p, {"permutation": axes}, [value], [output]))
            self._transposed[value, axes] = output
        return self._transposed[value, axes]

    def _append_node(self, node: Node) -> None:
        self._graph.nodes.append(node)
        if self._per_run_values.intersection(node.inputs):
            self._per_run_values.update(node.outputs)

    def _evaluate_members(self, *inputs: jax.Array) -> tuple[list[jax.Array], ...]:
        """Return, for one run, the list of each struct's members."""
        self._graph.outputs = [value for members in self._members.values() for value in members]
        outputs = iter(LanesInterpreter(run_count=1).evaluate(self._graph, inputs))
        return tuple([next(outputs) for _ in members] for members in self._members.values())
