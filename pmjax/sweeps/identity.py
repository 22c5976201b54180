"""Digests of all that determines a simulation's numbers, and of nothing that depends on the machine.

Names and settings are not enough: they miss an edit to a user's learner, and the values in a function's closure. The
traced program covers both. The data from a learner's `setup` is left out, because its bits depend on the BLAS kernel.
"""

import uuid

import jax

import pmjax
from pmjax.core.per_run import get_per_run_values
from pmjax.core.pytree_dataclass import PyTreeDataclass, is_fully_builtin
from pmjax.engines.executables import compute_engine_source_digest
from pmjax.games.base import AnyGame
from pmjax.run.simulation import Simulation
from pmjax.util.digest import compute_digest

_GAME_LABEL_KEYS = ("name", "actions", "outcomes", "parameters", "feedback")


def compute_input_digests(
    simulation: Simulation, block_size: int, inputs_vary: tuple[bool, ...], script_digest: str
) -> dict[str, str]:
    """Return a digest for each input of a case. None depends on the number of seeds, so that a study can add seeds."""
    setup = simulation.setup
    program = compute_program_digest(simulation) if is_reusable(simulation) else uuid.uuid4().hex
    return {
        "game": _compute_game_digest(setup.game),
        "learner": _compute_fields_digest(setup.learner),
        "environment": compute_digest([_compute_fields_digest(setup.environment), script_digest]),
        "program": compute_digest([program, inputs_vary]),
        "schedule": compute_digest([setup.size.seed, block_size, simulation.rounds]),
    }


def is_reusable(simulation: Simulation) -> bool:
    """Return whether the digests cover the whole program. They cannot cover the Python function behind a callback."""
    return not simulation.traced.program.fingerprint.opaque_parameters


def compute_program_digest(simulation: Simulation) -> str:
    traced = simulation.traced
    versions = pmjax.__version__, jax.__version__, simulation.engine.name, compute_engine_source_digest()
    program = traced.program.fingerprint.digest, traced.program.inputs_vary
    return compute_digest([versions, program, *traced.snapshot, *traced.totals])


def _compute_game_digest(game: AnyGame) -> str:
    """Return a digest of the game's numbers. Of a finite game's symbols it covers the indices, not the names."""
    numbers = {key: value for key, value in game.to_dict().items() if key not in _GAME_LABEL_KEYS}
    reference_game = getattr(game, "reference_game", None)
    return compute_digest(
        [numbers, getattr(game, "signal", None), reference_game and _compute_game_digest(reference_game)]
    )


def _compute_fields_digest(component: PyTreeDataclass) -> str:
    """Return a digest of the fields. The static fields of user-defined code act through the program and its inputs."""
    if is_fully_builtin(component):
        return compute_digest([component.to_dict(), *get_per_run_values(component).values()])
    return compute_digest(jax.tree.leaves(component))
