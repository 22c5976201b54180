"""The entry of an engine's rule table, which maps a primitive's name to its implementation."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from pmjax.engines.graph import Node

_IGNORED_PARAMETERS = ("sharding", "out_sharding")  # a block of runs is on one device


class Rule(NamedTuple):
    """How an engine implements one primitive.

    Attributes:
        apply: computes a node's outputs. Each engine's `rules` documents the signature.
        parameters: the space-separated names of the parameters that `apply` supports, or None if it supports all.
        kind: "layout" only rearranges entries, and "elementwise" has one formula for each entry.
    """

    apply: Callable[..., Any]
    parameters: str | None = ""
    kind: Literal["layout", "elementwise", "general"] = "general"

    def find_unsupported_parameter(self, node: Node) -> str | None:
        """Return the name of a parameter of `node` that is not None and that `apply` would ignore, if there is one."""
        if self.parameters is None:
            return None
        supported = {*self.parameters.split(), *_IGNORED_PARAMETERS}
        return next((name for name, value in node.params.items() if value is not None and name not in supported), None)
