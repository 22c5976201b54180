"""Rules for factorisations and solves. They call the in-place functions of `c/linalg.h` on copies of the operands."""

import math

from pmjax.engines.graph import Graph, Node
from pmjax.engines.kernel.generator import CodeGenerator
from pmjax.engines.kernel.rules.layout import reverse_axes, transpose_axes
from pmjax.engines.kernel.tensors import Tensor, get_shape_and_dtype
from pmjax.engines.rule import Rule


def _copy_to_array(generator: CodeGenerator, tensor: Tensor) -> Tensor:
    return generator.emit_copy(generator.declare_array(tensor.shape, tensor.dtype), tensor)


def _emit_call(generator: CodeGenerator, function: str, template_arguments: tuple[int, ...], *arrays: Tensor) -> None:
    """Emit `function<Scope, batch_size, *template_arguments>(*arrays)`."""
    scope = "Warp" if generator.is_warp_cooperative else "Thread"
    batch_size = math.prod(arrays[0].shape[:-2])
    template = ", ".join(map(str, [scope, batch_size, *template_arguments]))
    arguments = ", ".join(str(array.name) for array in arrays)
    with generator.synchronize_writes():
        generator.emit(f"{function}<{template}>({arguments});")


def _transpose_matrices(tensor: Tensor) -> Tensor:
    return transpose_axes(tensor, [*range(tensor.ndim - 2), tensor.ndim - 1, tensor.ndim - 2])


def _emit_cholesky(generator: CodeGenerator, node: Node, matrix: Tensor) -> Tensor:
    factor = _copy_to_array(generator, matrix)
    _emit_call(generator, "factor_cholesky", matrix.shape[-1:], factor)
    return factor


def _emit_lu(generator: CodeGenerator, node: Node, matrix: Tensor) -> list[Tensor]:
    factors = _copy_to_array(generator, matrix)
    pivots, permutation = (generator.declare_array(*get_shape_and_dtype(value)) for value in node.outputs[1:])
    _emit_call(generator, "factor_lu", matrix.shape[-2:], factors, pivots, permutation)
    return [factors, pivots, permutation]


def _emit_triangular_solve(generator: CodeGenerator, node: Node, matrix: Tensor, right_side: Tensor) -> Tensor:
    """Reduce every case to L x = b with a lower triangular L, by transposing and by reversing axes."""
    is_left = node.params["left_side"]
    is_transposed = node.params["transpose_a"] == is_left
    is_upper = node.params["lower"] == is_transposed
    is_vector = right_side.ndim < matrix.ndim
    if is_transposed:
        matrix = _transpose_matrices(matrix)
    if is_vector:
        columns = right_side.view((*right_side.shape, 1), lambda index: index[:-1])
    else:
        columns = right_side if is_left else _transpose_matrices(right_side)

    # Reversing the rows and the columns of an upper triangular matrix makes it lower triangular.
    reversed_axes = [matrix.ndim - 2, matrix.ndim - 1] if is_upper else []
    solution = _copy_to_array(generator, reverse_axes(columns, reversed_axes[:1]))
    lower = _copy_to_array(generator, reverse_axes(matrix, reversed_axes))
    template_arguments = (*solution.shape[-2:], int(node.params["unit_diagonal"]))
    _emit_call(generator, "solve_lower_triangular", template_arguments, lower, solution)
    solution = reverse_axes(solution, reversed_axes[:1])

    if is_vector:
        return solution.view(right_side.shape, lambda index: [*index, 0])
    return solution if is_left else _transpose_matrices(solution)


def _emit_custom_linear_solve(generator: CodeGenerator, node: Node, *operands: Tensor) -> list[Tensor]:
    """Inline `solve`. The other three jaxprs serve only derivatives. The operands are all their constants, then b."""
    counts = node.params["const_lengths"]
    solve_start = counts.matvec + counts.vecmat
    inputs = [*operands[solve_start : solve_start + counts.solve], *operands[sum(counts) :]]
    return generator.evaluate(Graph(node.params["jaxprs"].solve), generator.materialize_all(inputs))


RULES = {
    "cholesky": Rule(_emit_cholesky),
    "custom_linear_solve": Rule(_emit_custom_linear_solve, "const_lengths jaxprs"),
    "lu": Rule(_emit_lu),
    "triangular_solve": Rule(_emit_triangular_solve, "conjugate_a left_side lower transpose_a unit_diagonal"),
}
