"""The kernel engine's rule table, with one entry for each primitive that it supports.

A rule is `apply(generator, node, *operands)`. It returns the output `Tensor`, or a list for several outputs. A rule of
the kind "layout" or "elementwise" is lazy: it needs to emit no statement.
"""

from pmjax.engines.kernel.rules import control, elementwise, indexing, keys, layout, linalg, reductions
from pmjax.engines.rule import Rule

RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **layout.RULES,
    **reductions.RULES,
    **indexing.RULES,
    **linalg.RULES,
    **keys.RULES,
    **control.RULES,
}
