"""The stochastic regime of games whose outcome is a vector."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from pmjax.core.rules import FiniteRules, Rules
from pmjax.core.types import HostOrDeviceArray
from pmjax.environments.distribution import FixedMeanEnvironment, OutcomeDistribution
from pmjax.games.arm_game import count_arms, enumerate_loss_vectors
from pmjax.games.base import AnyGame
from pmjax.util.display import format_list
from pmjax.util.errors import InputError, UnsupportedGameError
from pmjax.util.labels import Labels, argsort_numbered_labels, find_label_indices, reindex_last_axis
from pmjax.util.validation import check_number, is_traced, validate_real_array


class VectorMeanEnvironment(FixedMeanEnvironment):
    """Outcomes with one mean vector. It has several rows when it holds the phases of another environment."""

    distribution_field: ClassVar[str | None] = None

    def convert_rows(self) -> HostOrDeviceArray:
        rows = validate_real_array(self.rows_field, self.rows)
        if rows.ndim not in (1, 2) or not rows.size:
            raise InputError(f"{self.rows_field} has shape {rows.shape}. It must be a list of numbers.")
        return rows

    def align_rows(self, rows: HostOrDeviceArray, labels: Labels, game: AnyGame) -> HostOrDeviceArray:
        return align_with_parameters(rows, labels, game)

    def check(self, game: AnyGame, horizon: int, seeds: int) -> None:
        if len(self.shape) != 1:
            raise InputError(
                f"{self.rows_field} has shape {self.shape}. Give one row; or per_run(...) for a row in each run; or "
                f"Switching({type(self).__name__}(...), lengths) for one in each phase."
            )
        self.check_rows(game)

    def make_distribution(self, rules: Rules) -> OutcomeDistribution:
        return OutcomeDistribution.from_mean(self.rows, rules)


class Linear(VectorMeanEnvironment):
    """One vector `theta`, [n], in every round of a `LinearGame`. The game defines the noise.

    It may be `per_run`. A pandas object is matched to the game's parameters by label, or taken in order if they are
    only numbered.

    >>> Linear([0.3, -0.5])
    Linear(theta=[0.3, -0.5])
    """

    is_builtin = True
    rows_field: ClassVar[str] = "theta"

    theta: HostOrDeviceArray

    def check_rows(self, game: Any) -> None:
        if game.is_finite:
            raise UnsupportedGameError(f"Linear is for a LinearGame. For a {game.kind}, use Stochastic(distribution).")
        super().check_rows(game)


class Bernoulli(VectorMeanEnvironment):
    """Independent arms. Arm i has a loss of 1 with probability `means[i]`, and otherwise 0.

    It supports `bandit` and the other games of arms at any size. `means` may be `per_run`. A pandas object is matched
    to the arms by label, or taken in order if they are only numbered.

    >>> from pmjax import Switching
    >>> Switching([Bernoulli([0.4, 0.5]), Bernoulli([0.6, 0.5])], lengths=1000).distributions
    Bernoulli(means=[[0.4, 0.5], [0.6, 0.5]])
    """

    is_builtin = True
    rows_field: ClassVar[str] = "means"

    means: HostOrDeviceArray

    def convert_rows(self) -> HostOrDeviceArray:
        rows = super().convert_rows()
        if not is_traced(rows):
            check_number("A mean", float(rows.min()), 0, 1)
            check_number("A mean", float(rows.max()), 0, 1)
        return rows

    def check_rows(self, game: Any) -> None:
        if not game.is_finite:
            if game.noise not in ("coins", "bernoulli"):
                raise UnsupportedGameError(f"This game's noise is {game.noise!r}, not Bernoulli. Use Linear(theta).")
            super().check_rows(game)
            return
        arm_count = count_arms(game)
        if arm_count is None:
            raise UnsupportedGameError(
                "Bernoulli is for games of arms, such as bandit(k). Use Stochastic(distribution)."
            )
        if arm_count != self.shape[-1]:
            raise InputError(
                f"means has {self.shape[-1]} numbers, but the game has {arm_count} arms. Give one for each."
            )

    def make_distribution(self, rules: Rules) -> OutcomeDistribution:
        if not isinstance(rules, FiniteRules):
            return super().make_distribution(rules)
        # The outcomes of a finite game of arms are the binary loss vectors x, with ν(x) = Π_i P(arm i loses x_i).
        arm_loses = enumerate_loss_vectors(self.means.shape[-1])[0] == 1
        means = self.means[..., None, :]
        return OutcomeDistribution.from_mean(jnp.where(arm_loses, means, 1 - means).prod(axis=-1), rules)


def align_with_parameters(rows: HostOrDeviceArray, labels: Labels, game: AnyGame) -> HostOrDeviceArray:
    """Return `rows`, [..., labels], with the last axis in the order of the game's parameters or arms.

    None may be missing. If the game names them only by index, labels such as "arm2" are sorted by number.
    """
    indices = tuple(map(str, range(len(labels))))
    names = indices if game.vector_form is None else game.vector_form.parameters
    if names == indices and not any(label.replace(".", "").isdecimal() for label in labels):
        return rows[..., np.array(argsort_numbered_labels(labels))]
    matched_indices = find_label_indices(labels, names, "arm or parameter")
    missing_names = [name for index, name in enumerate(names) if index not in matched_indices]
    if missing_names:
        raise InputError(f"There is no number for {format_list(missing_names)}. Give one for each arm or parameter.")
    return reindex_last_axis(rows, labels, names, "arm or parameter")
