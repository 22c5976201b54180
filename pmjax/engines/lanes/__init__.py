"""`vmap` with the runs on the last axis, where they map onto the processor's SIMD lanes.

`jax.vmap` puts the batch axis first, which leaves XLA to vectorise over a handful of actions. This package evaluates
the graph of one run with the batch axis last instead. It unrolls small reductions, turns lookups into selects and
controls fusion. A primitive without a rule falls back to `jax.vmap`, so any JAX code works.
"""
