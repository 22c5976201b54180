"""`Agent`: a learner that plays against outcomes from outside the simulator."""

import uuid
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np

from pmjax.core.delay import MAX_DELAY
from pmjax.core.learner import Learner
from pmjax.core.pytree_dataclass import is_fully_builtin
from pmjax.core.specialization import walk_learners
from pmjax.engines.fingerprint import from_raw_array, to_raw_array
from pmjax.games.base import AnyGame
from pmjax.run.agent_file import AgentSnapshot, read_snapshot, write_snapshot
from pmjax.run.agent_migration import upgrade_version_1
from pmjax.run.contexts import is_context_table, parse_context, parse_context_table
from pmjax.run.problem import MAX_HORIZON, resolve_learner
from pmjax.run.stepping import DecidedRound, LearnerStepper, PackedReport, encode_feedback, validate_single_run
from pmjax.util.errors import InputError
from pmjax.util.input_files import PathLike, wrap_file_errors
from pmjax.util.labels import Labels
from pmjax.util.validation import validate_integer

_NO_CONTEXT = np.zeros(0)
_MAX_LINEAGE_LENGTH = 1000
_STORED_PREFIX = "pending"  # of the paths of the stored rounds' arrays in a snapshot
_REPORT_KEYS = "reports/current", "reports/played"  # of the values of `_current.report` and `_played_report`


class Agent:
    """Call `act`, play that action in your system, and pass the feedback to `observe`.

    An agent uses the random bits of run 0 of `simulate` with the same `seed`, and so plays as that run does. It can be
    saved, pickled and copied at any point of a round, and copies are independent. It runs on the CPU. An invalid
    symbol, or an `act` or an `observe` out of turn, raises an InputError and leaves the agent unchanged.

    >>> import pmjax as pm
    >>> game = pm.games.apple_tasting()
    >>> agent = Agent(game, pm.BOBWGlobal())
    >>> for apple in [0, 1, 1, 1]:
    ...     action = agent.act()
    ...     agent.observe(game.feedback[action][apple])
    >>> agent.rounds, agent.q.shape, sorted(agent.report)
    (4, (2,), ['beta', 'entropy', 'gamma', 'q'])

    Args:
        seed: an integer or a JAX key.
        horizon: the number of rounds, for a learner that computes its constants from it. The agent stops there.
        max_pending: the number of actions that may await their feedback at once. At most 100,000.

    Attributes:
        rounds: the number of rounds that have been observed or discarded.
        context_labels: the labels of the first labelled context, in the order that the learner sees, or None.
    """

    def __init__(
        self,
        game: AnyGame,
        learner: Learner,
        seed: int | jax.Array = 0,
        horizon: int | None = None,
        max_pending: int = 1,
    ) -> None:
        size = validate_single_run(game, learner, horizon, seed)
        self.game = game
        self.learner = learner
        self.seed = size.seed
        self.horizon = horizon and size.horizon
        self.max_pending = validate_integer("max_pending", max_pending, 1, MAX_DELAY)
        self.rounds = 0
        self._pending_actions: dict[int, int] = {}
        self._stored_rounds: dict[int, DecidedRound] = {}  # the pending rounds, if `max_pending` is above 1
        self.context_labels: Labels | None = None
        self._id = uuid.uuid4().hex
        self._lineage = {self._id: 0}  # see `AgentSnapshot.lineage`
        self._feature_count: int | None = None  # None until the steps are compiled for a length of context
        self._pending_feedback: list[float] = []  # of the last round, applied when the next one is decided
        self._current: DecidedRound
        self._played_report: PackedReport | None = None
        if is_fully_builtin(learner) and not learner.contextual:
            self._start_run(_NO_CONTEXT)
        else:  # it may read a context, whose length is unknown until the first `act`
            resolve_learner(learner, game.with_contexts(1))

    @property
    def next_round(self) -> int:
        """The index of the round that the next `act` plays, counted from 0."""
        return self.rounds + len(self._pending_actions)

    @property
    def pending(self) -> dict[int, int]:
        """The action of each round that awaits its feedback, by the round's index, oldest first."""
        return dict(self._pending_actions)

    @property
    def action(self) -> int | None:
        """The latest action if it awaits its feedback, else None."""
        return self._pending_actions.get(self.next_round - 1)

    @property
    def probabilities(self) -> np.ndarray:
        """[k]: the distribution of `action` or, if that is None and there are no contexts, of the next action."""
        if self.action is not None:
            return np.array(self._current.p)[0]
        is_contextual = self._feature_count is None and any(x.contextual for x in walk_learners(self.learner))
        if self._feature_count or is_contextual:
            raise InputError("The probabilities depend on the next context. Call act(context) first.")
        return np.array(self._decide_round(_NO_CONTEXT).p)[0]

    @property
    def report(self) -> dict[str, Any]:
        """The learner's reports for the latest action, such as "q" and "beta". It is empty before the first `act`.

        They are the values that `simulate` records for that round. Each is also an attribute, as in `agent.beta`.
        """
        return {} if self._played_report is None else self._played_report.unpack()

    def __getattr__(self, name: str) -> Any:
        report = self.report if "_played_report" in vars(self) and not name.startswith("_") else {}
        if name not in report:
            raise AttributeError(
                f"This agent has no {name!r}. The reports of its latest action are: {', '.join(report) or 'none yet'}."
            )
        return report[name]

    def act(self, context: Any = None) -> Any:
        """Return the index of the action of round `next_round`.

        Args:
            context: [D], in every round or in none. A Series, a dictionary or a DataFrame with one row is matched to
                `context_labels`, and a list or an array is read in that order. Booleans count as 0 and 1. If
                `max_pending` is above 1, a DataFrame, a matrix or a list of contexts plays one round for each row,
                and the result is an array of actions.
        """
        if self.max_pending > 1 and is_context_table(context):
            contexts, labels = parse_context_table(context, self.context_labels)
            self._check_can_act(len(contexts))
            return np.array([self._play_round(row, labels) for row in contexts], int)
        self._check_can_act(1)
        values, labels = (_NO_CONTEXT, None) if context is None else parse_context(context, self.context_labels)
        return self._play_round(values, labels)

    def observe(self, symbol: Any, round: int | None = None) -> None:
        """End a round with its action's feedback: a symbol of `game.feedback`, or the observed numbers.

        Args:
            symbol: in a linear game, the observed vector. A game of arms takes the losses of the revealed arms in
                order, or those of all arms, or a symbol of its finite form such as "01?". A duel takes x_i - x_j, or
                "first", "tie" or "second". The finite form accepts only losses of 0 and 1; for others, build the game
                with `table=False`.
            round: the index of any pending round. It may be omitted if only one is pending.
        """
        t = self._find_pending_round(round)
        feedback = encode_feedback(self.game, self._pending_actions[t], symbol)
        if self.max_pending == 1:
            self._pending_feedback = feedback
        else:
            self._current = self._stepper.apply_late_feedback(self._current, self._stored_rounds[t], feedback)
        self._end_round(t)

    def discard(self, round: int | None = None) -> None:
        """End a round whose feedback will never arrive. `round` is as in `observe`.

        A contextual learner restarts its regression when it observes a round that changes a feature's range
        drastically. That restart is skipped if the round is discarded.
        """
        t = self._find_pending_round(round)
        self._stepper.store_round(self._current)  # rejects a learner that needs feedback after every action
        self._end_round(t)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the agent to one file, atomically, at any point of a round.

        The file may hold an earlier state of this agent. Replacing any other file requires `overwrite`, also that of
        another agent with equal settings, or of a copy that has played rounds of its own.

        The file is a zip archive with checksums. `header.json` has the format version, the game, the learner's class
        name and fields, the seed, the round, the pending actions, the last feedback, the context labels and the ids
        that identify the agent. `state/*.npy` are the arrays of the learner, its reports and the pending rounds, and
        the header names each by its path.
        """
        write_snapshot(path, self._take_snapshot(), overwrite)

    @classmethod
    def load(cls, path: PathLike, learner: Learner | None = None) -> Self:
        """Return the agent saved in `path`. The file holds only data, and no module that it names is imported.

        Files of earlier releases are converted. A learner whose state has changed its names or shapes is rejected.

        Args:
            learner: the learner that was saved. Required if it holds a function or its class has been renamed.
        """
        with wrap_file_errors(path) as file:
            snapshot = read_snapshot(file, learner)
            agent = cls(snapshot.game, snapshot.learner, snapshot.seed, snapshot.horizon, snapshot.max_pending)
            agent._restore_snapshot(snapshot)
        return agent

    def __getstate__(self) -> tuple[AgentSnapshot, dict[str, Any]]:
        """Return the snapshot, and the other attributes without the executables and the device arrays."""
        omitted_names = "_stepper", "_current", "_stored_rounds", "_played_report"
        attributes = {name: value for name, value in vars(self).items() if name not in omitted_names}
        return self._take_snapshot(), attributes

    def __setstate__(self, state: tuple[AgentSnapshot, dict[str, Any]]) -> None:
        snapshot, attributes = state
        vars(self).update(attributes)
        self._restore_snapshot(snapshot)

    def __repr__(self) -> str:
        return f"<Agent: {self.learner.label} on {self.game.name or 'a game'}, after {self.rounds:,} rounds>"

    def _check_can_act(self, round_count: int) -> None:
        """Raise an InputError if `round_count` more rounds would exceed `max_pending` or the horizon."""
        if self.max_pending == 1 and self._pending_actions:
            raise InputError(
                f"Action {self.action} still awaits its symbol. Call observe before you act again, or construct the "
                "agent with a larger max_pending."
            )
        if len(self._pending_actions) + round_count > self.max_pending:
            raise InputError(
                f"{len(self._pending_actions):,} rounds await their symbols, and {round_count:,} more would exceed "
                f"max_pending={self.max_pending}. Call observe or discard before you act again."
            )
        horizon = self.horizon or MAX_HORIZON
        if self.next_round == horizon:
            raise InputError(f"The agent has played all {horizon:,} rounds of its horizon.")
        if self.next_round + round_count > horizon:
            raise InputError(
                f"There are {round_count:,} contexts, but only {horizon - self.next_round:,} rounds remain."
            )

    def _play_round(self, context: np.ndarray, labels: Labels | None) -> int:
        decided = self._decide_round(context)
        if not np.asarray(decided.valid)[0]:
            p = np.array(decided.p)[0]
            raise InputError(f"{self.learner.label} has failed: its probabilities {p} are not a distribution.")
        t = self.next_round
        if self.max_pending > 1:
            self._stored_rounds[t] = self._stepper.store_round(decided)
            self._increment_revision()
        self._current = decided
        self._played_report = decided.report
        self.context_labels = labels
        self._pending_actions[t] = int(np.asarray(decided.action)[0])
        return self._pending_actions[t]

    def _find_pending_round(self, requested_round: int | None) -> int:
        """Return the index of the pending round that the argument `round` selects."""
        if requested_round is None:
            if not self._pending_actions:
                raise InputError("No action awaits a symbol. Call act first.")
            if len(self._pending_actions) > 1:
                raise InputError(f"{len(self._pending_actions):,} rounds await their symbols. Select one with round=.")
            return next(iter(self._pending_actions))
        t = validate_integer("round", requested_round, 0, MAX_HORIZON)
        if t >= self.next_round:
            raise InputError(f"Round {t} has not been played. The next round is {self.next_round}, counted from 0.")
        if t not in self._pending_actions:
            raise InputError(f"Round {t} has already been observed or discarded.")
        return t

    def _end_round(self, t: int) -> None:
        del self._pending_actions[t]
        self._stored_rounds.pop(t, None)
        self.rounds += 1
        self._increment_revision()

    def _increment_revision(self) -> None:
        self._lineage[self._id] = next(reversed(self._lineage.values())) + 1

    def _start_run(self, context: np.ndarray) -> None:
        stepper = LearnerStepper(self.game.with_contexts(len(context)), self.learner, self.horizon, self.seed)
        first_round = stepper.start(context)
        if self.max_pending > 1:
            stepper.store_round(first_round)  # rejects a learner that needs immediate feedback
        self._current = first_round
        self._stepper = stepper
        self._feature_count = len(context)

    def _decide_round(self, context: np.ndarray) -> DecidedRound:
        """Return round `next_round`. It does not become `_current` while late feedback can still change it."""
        if not self.next_round and (len(context) or self._feature_count != 0):
            self._start_run(context)
        elif len(context) != self._feature_count:
            raise InputError(
                f"The context has {len(context)} numbers, but those of earlier rounds had {self._feature_count}. "
                "Give one of the same length in every round."
            )
        elif self._pending_feedback:
            self._current = self._stepper.advance(self._current, self._pending_feedback, context)
            self._pending_feedback = []
        elif np.asarray(self._current.t)[0] < self.next_round:
            return self._stepper.decide_next_round(self._current, context)
        return self._current

    def _take_snapshot(self) -> AgentSnapshot:
        state = {}
        if self._feature_count is not None:
            reports = zip(_REPORT_KEYS, (self._current.report, self._played_report), strict=True)
            state = _get_arrays_by_path(self._current._replace(report=None))
            state |= {key: np.asarray(report.values) for key, report in reports if report is not None}
        return AgentSnapshot(
            game=self.game,
            learner=self.learner,
            seed=self.seed,
            horizon=self.horizon,
            max_pending=self.max_pending,
            rounds=self.rounds,
            pending=list(self._pending_actions.items()),
            feature_count=self._feature_count,
            context_labels=self.context_labels,
            pending_feedback=self._pending_feedback,
            lineage=dict(self._lineage),
            state=state | _concatenate_rounds(list(self._stored_rounds.values())),
        )

    def _restore_snapshot(self, snapshot: AgentSnapshot) -> None:
        self.rounds = snapshot.rounds
        self._pending_actions = dict(snapshot.pending)
        self._stored_rounds = {}
        self._played_report = None
        self.context_labels = snapshot.context_labels
        self._pending_feedback = snapshot.pending_feedback
        # Rounds from here on are recorded under a new id, since other copies of the snapshot may diverge.
        self._id = uuid.uuid4().hex
        self._lineage = dict(list(snapshot.lineage.items())[-_MAX_LINEAGE_LENGTH:])
        if snapshot.feature_count is None:
            return
        self._start_run(np.zeros(snapshot.feature_count))
        templates = {}
        if self.max_pending > 1:
            templates = dict.fromkeys(self._pending_actions, self._stepper.store_round(self._current))
        first_round = self._current._replace(report=None)
        expected = _get_arrays_by_path(first_round) | _concatenate_rounds(list(templates.values()))
        stored = snapshot.state
        if isinstance(stored, list):
            stored = _get_arrays_by_path(upgrade_version_1(first_round, stored))
        report, self._played_report = (_read_report(self._current.report, stored.get(key)) for key in _REPORT_KEYS)
        stored = {path: array for path, array in stored.items() if path not in _REPORT_KEYS}
        if _get_layout(stored) != _get_layout(expected):
            raise InputError(f"holds another state than {self.learner.label} now keeps. Restore the learner's code.")
        self._current = _read_round(first_round, stored)._replace(report=report)
        for row, (t, template) in enumerate(templates.items()):
            self._stored_rounds[t] = _read_round(template, stored, _STORED_PREFIX, row)


def _concatenate_rounds(rounds: list[DecidedRound]) -> dict[str, np.ndarray]:
    """Return the arrays of stored `rounds` by prefixed path, with one row for each round."""
    arrays_by_round = list(map(_get_arrays_by_path, rounds))
    paths = arrays_by_round[0] if rounds else ()
    return {_STORED_PREFIX + path: np.concatenate([arrays[path] for arrays in arrays_by_round]) for path in paths}


def _read_round(template: DecidedRound, arrays: dict[str, np.ndarray], prefix: str = "", row: int = 0) -> DecidedRound:
    """Return the round in row `row` of `arrays`, with the structure and the dtypes of `template`."""

    def read_leaf(path: Any, leaf: jax.Array) -> Any:
        return from_raw_array(arrays[prefix + jax.tree_util.keystr(path)][row : row + 1], leaf.dtype)

    return jax.tree.map_with_path(read_leaf, template)


def _read_report(template: Any, values: np.ndarray | None) -> PackedReport:
    """Return the report with the stored `values`. It is unknown if they are absent or have another size."""
    if values is None or values.shape != template.values.shape:
        values = np.full(template.values.shape, np.nan)
    return replace(template, values=values)


def _get_arrays_by_path(decided_round: DecidedRound) -> dict[str, np.ndarray]:
    return {jax.tree_util.keystr(path): to_raw_array(leaf) for path, leaf in jax.tree.leaves_with_path(decided_round)}


def _get_layout(arrays: dict[str, np.ndarray]) -> dict[str, tuple[tuple[int, ...], int]]:
    """Return each shape and item size. A .npy file does not preserve dtypes such as bfloat16."""
    return {path: (array.shape, array.dtype.itemsize) for path, array in arrays.items()}
