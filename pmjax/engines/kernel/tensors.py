"""Arrays as lazy C expressions, and the C structs in which arrays pass between the host and the kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pmjax.engines.fingerprint import to_raw_array
from pmjax.engines.graph import Value
from pmjax.engines.kernel.expressions import (
    Index,
    Shape,
    format_literal,
    get_c_type,
    get_storage_dtype,
    ravel_index,
    strip_parentheses,
)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A lazy array: no code is emitted until an entry is read.

    Attributes:
        at: returns the C expression for the entry at an index.
        cost: the number of operations in that expression. A memory read counts as none.
        name: the C variable, if the tensor is exactly that variable.
        hoisted_value: the same array in `HoistedConstants`, if no round can change it.
        reads_table: whether the expression reads a hoisted value from memory.
    """

    shape: Shape
    dtype: np.dtype
    at: Callable[[Index], str]
    cost: int = 0
    name: str | None = None
    hoisted_value: Value | None = None
    reads_table: bool = False

    @classmethod
    def full(cls, shape: Shape, dtype: np.dtype, expression: str) -> Self:
        return cls(shape, dtype, lambda index: expression)

    @classmethod
    def zeros(cls, shape: Shape, dtype: np.dtype) -> Self:
        return cls.full(shape, dtype, format_literal(0, dtype))

    @classmethod
    def from_scalar(cls, shape: Shape, dtype: np.dtype, name: str) -> Self:
        """Return the tensor whose only entry is the C scalar variable `name`."""
        return cls(shape, dtype, lambda index: name, name=name)

    @classmethod
    def from_array(cls, shape: Shape, dtype: np.dtype, name: str) -> Self:
        """Return the tensor that reads the C array or pointer `name` in row-major order."""
        return cls(shape, dtype, lambda index: f"{name}[{strip_parentheses(ravel_index(index, shape))}]", name=name)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def item(self) -> str:
        """The expression for the only entry."""
        return self.at([0] * self.ndim)

    def view(self, shape: Shape, map_index: Callable[[Index], Index]) -> Tensor:
        """Return the tensor of `shape` whose entry at `index` is this tensor's entry at `map_index(index)`."""
        return Tensor(
            shape, self.dtype, lambda index: self.at(map_index(index)), self.cost, reads_table=self.reads_table
        )


def get_shape_and_dtype(value: Value) -> tuple[Shape, np.dtype]:
    return tuple(map(int, value.aval.shape)), get_storage_dtype(value.aval.dtype)


class Struct:
    """A C struct of arrays, and the NumPy structured dtype with the same layout.

    Args:
        name: the name of the C type.
        member_prefix: what precedes a member's name in the kernel, such as "state->".
    """

    def __init__(self, name: str, member_prefix: str) -> None:
        self.name = name
        self.members: list[Tensor] = []
        self._member_prefix = member_prefix

    def add_member(self, value: Value) -> Tensor:
        member = Tensor.from_array(*get_shape_and_dtype(value), f"{self._member_prefix}m{len(self.members)}")
        self.members.append(member)
        return member

    @property
    def dtype(self) -> np.dtype:
        return np.dtype([(name, dtype, (size,)) for name, dtype, size in self._get_fields()], align=True)

    @property
    def declaration(self) -> str:
        members = "".join(f"  {get_c_type(dtype)} {name}[{size}];\n" for name, dtype, size in self._get_fields())
        return f"struct {self.name} {{\n{members}}};"

    def pack(self, arrays: Sequence[Any], *leading_shape: int) -> np.ndarray:
        """Return a structured array [*leading_shape], given one array [*leading_shape, ...] for each member."""
        structs = np.zeros(leading_shape, self.dtype)
        for i, (member, array) in enumerate(zip(self.members, arrays, strict=True)):
            data = to_raw_array(array)
            if data.ndim > array.ndim:  # a PRNG key's two uint32 words become one uint64
                data = np.ascontiguousarray(data).view(member.dtype)
            structs[f"m{i}"][..., : member.size] = data.reshape(*leading_shape, member.size)
        return structs

    def unpack(self, structs: np.ndarray) -> list[np.ndarray]:
        """Return one array [*structs.shape, ...] for each member."""
        return [
            structs[f"m{i}"][..., : member.size].reshape(structs.shape + member.shape)
            for i, member in enumerate(self.members)
        ]

    def _get_fields(self) -> list[tuple[str, np.dtype, int]]:
        """Return each field's name, dtype and length, with padding because C has no empty arrays or structs."""
        fields = [(f"m{i}", member.dtype, max(1, member.size)) for i, member in enumerate(self.members)]
        return fields or [("unused", np.dtype(np.uint8), 1)]
