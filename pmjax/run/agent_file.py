"""The file format of a saved agent: a zip archive with its settings in JSON and its state in .npy arrays."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pmjax.core.learner import Learner
from pmjax.core.pytree_dataclass import PyTreeDataclass, iterate_subclasses
from pmjax.games.base import AnyGame
from pmjax.games.catalogue import from_dict
from pmjax.learners import LEARNERS
from pmjax.util.archives import pack_archive, unpack_archive
from pmjax.util.errors import InputError
from pmjax.util.input_files import PathLike
from pmjax.util.labels import Labels
from pmjax.util.output_files import prepare_output_path, write_atomically

FORMAT_VERSION = 2

_FORMAT_NAME = "pmjax agent"


class AgentSnapshot(NamedTuple):
    """Everything that determines an `Agent`.

    Attributes:
        pending: the index and the action of each round that awaits its feedback, oldest first.
        feature_count: the length of a context, or None if the learner has no state yet.
        pending_feedback: the encoded feedback of the last round, if `state` does not include it yet.
        lineage: the ids of the agent objects that played this agent's rounds, oldest first, each with the revision
            that it reached. A revision counts the ended rounds and, if `max_pending` is above 1, the actions too.
            Every load or copy gets a new id. A snapshot is an earlier state of this agent if and only if its last id
            is listed here with at least its revision.
        state: the arrays of the latest `DecidedRound` and of the stored ones, by pytree path, and the reports. A
            list, in leaf order, if read from format version 1.
    """

    game: AnyGame
    learner: Learner
    seed: int
    horizon: int | None
    max_pending: int
    rounds: int
    pending: list[tuple[int, int]]
    feature_count: int | None
    context_labels: Labels | None
    pending_feedback: list[float]
    lineage: dict[str, int]
    state: dict[str, np.ndarray] | list[np.ndarray]


def write_snapshot(path: PathLike, snapshot: AgentSnapshot, overwrite: bool) -> None:
    """Write `snapshot` atomically. Without `overwrite`, only an earlier state of the same agent is replaced."""
    state = snapshot.state
    assert isinstance(state, dict)
    header = snapshot._asdict() | {
        "format": _FORMAT_NAME,
        "format_version": FORMAT_VERSION,
        "game": snapshot.game.to_dict(),
        "learner": _encode_value(snapshot.learner),
        "state": list(state),
    }
    content = pack_archive(header, {f"state/{index}": array for index, array in enumerate(state.values())})
    write_atomically(
        prepare_output_path(path, overwrite or _holds_earlier_state(Path(path).expanduser(), snapshot)), content
    )


def read_snapshot(file: Path, learner: Learner | None) -> AgentSnapshot:
    """Return the snapshot in `file`. `learner`, if given, replaces the stored one and must have the same fields."""
    file.open("rb").close()  # report a missing or unreadable file as such
    header, arrays = unpack_archive(file) or ({}, {})
    if header.get("format") != _FORMAT_NAME:
        raise InputError("is corrupt, or is not a file that Agent.save wrote.")
    version = header["format_version"]
    if version > FORMAT_VERSION:
        raise InputError(f"is in format version {version}, which this pmjax cannot read. Upgrade pmjax.")
    stored_fields = header["learner"]["fields"]
    if learner is None:
        learner = _decode_value(header["learner"])
    elif not isinstance(learner, Learner) or not _is_subset(stored_fields, _encode_value(learner)["fields"]):
        raise InputError(f"was saved with the constants {stored_fields}, not with {learner!r:.80}.")
    state: Any = list(arrays.values())
    if version == 1:
        header = _upgrade_header(header)
    else:
        state = dict(zip(header["state"], state, strict=False))
    game_defaults = {"precision": "float64"} if "feedback" in header["game"] else {}  # stored losses are exact
    return AgentSnapshot(*(header[name] for name in AgentSnapshot._fields))._replace(
        game=from_dict(game_defaults | header["game"]),
        learner=learner,
        context_labels=header["context_labels"] and tuple(header["context_labels"]),
        state=state,
    )


def _upgrade_header(header: dict[str, Any]) -> dict[str, Any]:
    """Return a version 1 header with the keys of version 2. The agent's id is a digest of the header."""
    agent_id = hashlib.sha256(json.dumps(header).encode()).hexdigest()[:32]
    return header | {
        "max_pending": 1,
        "pending": [] if header["action"] is None else [(header["rounds"], header["action"])],
        "feature_count": header["features"],
        "context_labels": None,
        "pending_feedback": header["seen"],
        "lineage": {agent_id: header["rounds"]},
    }


def _holds_earlier_state(file: Path, snapshot: AgentSnapshot) -> bool:
    header, _ = unpack_archive(file, ()) or ({}, {})
    if header.get("format") != _FORMAT_NAME or header["format_version"] > FORMAT_VERSION:
        return False
    if header["format_version"] == 1:
        header = _upgrade_header(header)
    last_id, revision = list(header["lineage"].items())[-1]
    return revision <= snapshot.lineage.get(last_id, -1)


def _encode_value(value: Any) -> Any:
    """Return a field as JSON data that preserves its type. Of a function or an unknown object, only the name stays."""
    match value:
        case PyTreeDataclass():
            fields = {field.name: _encode_value(getattr(value, field.name)) for field in value._fields()}
            return {"class": type(value).__qualname__, "package": _get_package(type(value)), "fields": fields}
        case tuple():
            return {"tuple": list(map(_encode_value, value))}
        case list():
            return list(map(_encode_value, value))
        case dict():
            return {"object": "dict", "items": list(map(_encode_value, value.items()))}
        case _ if hasattr(value, "dtype"):
            return {"array": np.asarray(value).tolist(), "dtype": value.dtype.name}
        case None | str() | int() | float():
            return value
    return {"object": getattr(value, "__qualname__", type(value).__qualname__)}


def _decode_value(value: Any) -> Any:
    match value:
        case {"class": name, "package": package, "fields": fields}:
            cls = _find_class(name, package)
            unknown_names = fields.keys() - cls.__dataclass_fields__.keys()  # type: ignore[attr-defined]
            if unknown_names:
                raise InputError(f"stores the fields {sorted(unknown_names)}, which {name} no longer has.")
            return cls(**{key: _decode_value(item) for key, item in fields.items()})
        case {"tuple": items}:
            return tuple(map(_decode_value, items))
        case {"items": items}:
            return dict(map(_decode_value, items))
        case {"array": entries, "dtype": dtype}:
            return np.array(entries, dtype)[()]
        case {"object": name}:
            raise InputError(f"has a learner that holds {name}, which is not data. Pass that learner as learner=.")
        case list():
            return list(map(_decode_value, value))
    return value


def _is_subset(stored: Any, actual: Any) -> bool:
    """Return whether JSON data `stored` equals `actual`, ignoring keys that have been added since it was written."""
    if isinstance(stored, dict) and isinstance(actual, dict):
        return all(key in actual and _is_subset(item, actual[key]) for key, item in stored.items())
    if isinstance(stored, list) and isinstance(actual, list):
        return len(stored) == len(actual) and all(map(_is_subset, stored, actual, strict=True))
    return stored == actual


def _find_class(name: str, package: str) -> type[PyTreeDataclass]:
    """Return the most recently defined class called `name` in `package`. A user's class may have changed package."""
    classes = [cls for cls in (*LEARNERS.values(), *iterate_subclasses(PyTreeDataclass)) if cls.__qualname__ == name]
    matches = [cls for cls in classes if _get_package(cls) == package]
    if not matches and package != "pmjax":
        matches = [cls for cls in classes if not cls.is_builtin]
    if not matches:
        raise InputError(f"needs the class {name}, from {package}. Import or define it first, or pass learner=.")
    return matches[-1]


def _get_package(cls: type) -> str:
    return cls.__module__.partition(".")[0]
