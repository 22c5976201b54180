"""Differentiation of a catalogue game with respect to the real arguments of its constructor."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from pmjax.games.game import Game, get_concrete_value
from pmjax.util.validation import is_traced


def make_differentiable[**P](build_game: Callable[P, Game]) -> Callable[P, Game]:
    """Decorate a function whose game has losses that are affine in its real arguments.

    The game records its `constructor`, for `sensitivity`, and the arguments may be traced under a plain `jax.grad`.
    """

    @functools.wraps(build_game)
    def wrapper(*args: Any, **kwargs: Any) -> Game:
        arguments = inspect.signature(build_game).bind(*args, **kwargs).arguments
        tracers = {name: value for name, value in arguments.items() if is_traced(value)}
        arguments |= {name: get_concrete_value(name, tracer) for name, tracer in tracers.items()}
        constructor = functools.partial(wrapper, **arguments)
        game = build_game(**arguments).with_constructor(constructor)  # type: ignore[call-arg]
        loss = game.loss
        for name, tracer in tracers.items():
            derivative = constructor(**{name: float(arguments[name]) + 1}).loss - game.loss
            loss = loss + (tracer - arguments[name]) * derivative
        return game.with_loss(loss) if tracers else game

    return wrapper
