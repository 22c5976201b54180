"""Wraps any function of one run in a `Program`, so that the kernel engine can be compared with JAX itself."""

import jax
import jax.numpy as jnp
import numpy as np

from pmjax.engines.graph import Graph
from pmjax.engines.interface import Program
from pmjax.engines.kernel.backends import HostBackend
from pmjax.engines.kernel.engine import KernelBlock
from pmjax.engines.kernel.source import Kernel

HOST = HostBackend()


@jax.enable_x64(True)
def make_program(function, args, constant_count=0):
    """Return a program whose state is `(args, outputs)`. A round computes the outputs, which are also its totals.

    The first `constant_count` arguments are read as constants, so whatever depends only on them is hoisted.
    """
    arg_types = [jax.ShapeDtypeStruct(arg.shape[1:], arg.dtype) for arg in args]
    output_types = jax.tree.leaves(jax.eval_shape(function, *arg_types))
    counter_type = jax.ShapeDtypeStruct((), np.int32)

    def trace_graph(function, *arguments):
        return Graph(jax.make_jaxpr(function)(*arguments))

    def run_round(constants, args, outputs, t, run):
        return args, function(*constants[:constant_count], *args[constant_count:])

    return Program(
        trace_graph(lambda args: args, arg_types),
        trace_graph(lambda args: (args, [jnp.zeros(x.shape, x.dtype) for x in output_types]), arg_types),
        trace_graph(run_round, arg_types, arg_types, output_types, counter_type, counter_type),
        trace_graph(lambda *_: (), arg_types, arg_types, output_types),
        trace_graph(lambda constants, args, outputs: outputs, arg_types, arg_types, output_types),
        (True,) * len(args),
        (),
    )


def load_without_validation(block, kernel, backend):
    """Compile `kernel` for `block`, bypassing the cache and the validation, and fill each warp with runs."""
    block.launcher = backend.load_kernel(backend.get_compiler().compile(kernel.source))
    block.runs_per_warp = kernel.get_max_runs(backend.warp_size)


def evaluate_with_kernel(function, args, scope, backend=HOST, constant_count=0):
    """Return the leaves of `jax.vmap(function)(*args)`, computed by a generated kernel."""
    kernel = Kernel(make_program(function, args, constant_count), scope)
    block = KernelBlock(kernel, backend, args, np.arange(len(args[0]), dtype=np.int32), jax.devices("cpu")[0])
    load_without_validation(block, kernel, backend)
    block.advance(np.arange(2), [])
    return block.get_totals()
