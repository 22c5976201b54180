"""Dependency analysis and partial evaluation of a jaxpr. Each top-level equation counts as one operation."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxpr_as_fun

from pmjax.core.types import PyTree
from pmjax.util.jax_compat import lower_to_arrays


class Dataflow:
    """The trace of `function`, with x64 off, on arrays with the shapes and dtypes of `arguments`.

    Attributes:
        inputs, outputs: a variable for each leaf of the arguments and of the result. An output may be a literal. An
            argument that the function returns unchanged is the same variable in both lists.
        result: the result's pytree of shapes and dtypes.
    """

    def __init__(self, function: Callable[..., PyTree], *arguments: PyTree) -> None:
        types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
        with jax.enable_x64(True):  # so that float64 arguments keep their dtype
            jaxpr, self.result = jax.make_jaxpr(jax.enable_x64(False)(function), return_shape=True)(*types)
            self._jaxpr: Jaxpr = lower_to_arrays(jaxpr)
        self.inputs: list[Var] = self._jaxpr.invars
        self.outputs: list[Any] = self._jaxpr.outvars
        self._dependencies = {variable: frozenset([variable]) for variable in self.inputs}
        for equation in self._jaxpr.eqns:
            dependencies = frozenset().union(*map(self.get_dependencies, equation.invars))
            self._dependencies |= dict.fromkeys(equation.outvars, dependencies)

    def get_dependencies(self, atom: Any) -> frozenset[Var]:
        """Return the inputs from which a variable or a literal is computed."""
        return self._dependencies.get(atom, frozenset()) if isinstance(atom, Var) else frozenset()

    def hash_expressions(self, input_hashes: Sequence[int]) -> dict[Var, int]:
        """Return a hash of each variable's expression, to find equal expressions in two traces (value numbering).

        Constant arrays are identified by their shape and dtype only.
        """
        hashes = dict(zip(self.inputs, input_hashes, strict=True))
        hashes |= {variable: hash(variable.aval) for variable in self._jaxpr.constvars}
        for equation in self._jaxpr.eqns:
            operands = tuple(hashes[atom] if isinstance(atom, Var) else str(atom.val) for atom in equation.invars)
            operation = equation.primitive, str(equation.params), operands
            hashes |= {variable: hash((operation, index)) for index, variable in enumerate(equation.outvars)}
        return hashes

    def find_frontier(self, outputs: Sequence[Any], late_inputs: Collection[Var]) -> list[Var]:
        """Return the last variables on the paths to `outputs` that depend on some input, but on no late input.

        Together with `late_inputs` they determine `outputs`.
        """
        early_variables = {
            variable
            for variable, dependencies in self._dependencies.items()
            if dependencies and dependencies.isdisjoint(late_inputs)
        }
        operands = [atom for equation in self._select_equations(early_variables, outputs) for atom in equation.invars]
        variables = dict.fromkeys(_select_variables([*operands, *outputs]))
        return [variable for variable in variables if variable in early_variables]

    def compute_outputs(self, values: dict[Var, Array], outputs: Sequence[Any]) -> list[Array]:
        """Return the values of `outputs`, given the `values` of variables that determine them."""
        equations = self._select_equations(values.keys(), outputs)
        jaxpr = self._jaxpr.replace(invars=list(values), outvars=outputs, eqns=equations)
        with jax.enable_x64(True):  # the jaxpr states every dtype
            results = jaxpr_as_fun(jaxpr)(*values.values())
            return [jnp.asarray(x, atom.aval.dtype) for x, atom in zip(results, outputs, strict=True)]

    def _select_equations(self, known_variables: Collection[Var], outputs: Sequence[Any]) -> list[JaxprEqn]:
        """Return the equations that compute `outputs` from `known_variables` and the other inputs, in order."""
        required_variables = set(_select_variables(outputs)).difference(known_variables)
        equations = []
        for equation in reversed(self._jaxpr.eqns):
            if not required_variables.isdisjoint(equation.outvars):
                equations.append(equation)
                required_variables.update(x for x in _select_variables(equation.invars) if x not in known_variables)
        return equations[::-1]


def _select_variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]
