"""Reconstruction of a built-in learner or environment from the settings that stored results hold."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from pmjax.core.per_run import PerRun
from pmjax.core.pytree_dataclass import PyTreeDataclass, iterate_subclasses
from pmjax.environments import ENVIRONMENTS
from pmjax.learners import LEARNERS
from pmjax.results.cases import Case
from pmjax.results.result import PER_RUN_PREFIX
from pmjax.util.errors import InputError
from pmjax.util.names import build_from_registry

_PER_RUN_SETTING = re.compile(r"per_run\(([\dx]+), \w+\)")  # the `repr` of a `PerRun`
_LOG_SETTING = re.compile(r"[\dx]+, sha256 \w+")  # the result of `format_digest`


def restore_component(case: Case, role: str, row: int) -> Any:
    """Return the "learner" or the "environment" of `case`. Every run gets the per-run values of row `row`.

    Raises:
        InputError: if the component holds user-defined code or a log, of which results store only a digest.
    """
    component = case.spec.components[role]
    classes = {cls.get_snake_case_name(): cls for cls in iterate_subclasses(PyTreeDataclass) if cls.is_builtin}
    classes |= LEARNERS if role == "learner" else ENVIRONMENTS

    def make_error(missing_part: str) -> InputError:
        return InputError(
            f"The {role} {component.name} has {missing_part}, which stored results do not contain. Pass the original "
            f"as {role}=. On the command line, give --{role}, or the sweep's --study."
        )

    def restore_value(value: Any, path: list[str]) -> Any:
        if isinstance(value, Mapping):
            if value["name"] not in classes:
                raise make_error("user-defined code")
            fields = {key: restore_value(item, [*path, key]) for key, item in value.items() if key != "name"}
            return build_from_registry(role, value["name"], classes, fields)
        if isinstance(value, list) and any(isinstance(item, Mapping | str) for item in value):
            return tuple(restore_value(item, [*path, str(index)]) for index, item in enumerate(value))
        if isinstance(value, str) and _LOG_SETTING.fullmatch(value):
            raise make_error(f"a log of {path[-1]}")
        per_run_match = _PER_RUN_SETTING.fullmatch(value) if isinstance(value, str) else None
        if per_run_match:
            return read_per_run("_".join(path), tuple(map(int, per_run_match[1].split("x"))))
        return value

    def read_per_run(name: str, shape: tuple[int, ...]) -> PerRun:
        array = case.arrays.get(f"{PER_RUN_PREFIX}{role}_{name}")
        if array is None or np.isnan(array[row]).all():  # the prefix is used only if both components have the field
            array = case.arrays.get(PER_RUN_PREFIX + name)
        if array is None:
            raise make_error(f"per_run values of {name}")
        padded_value = np.asarray(array[row])  # a Dataset pads it to the largest shape of any case
        value_shape = shape[1:] + (1,) * (padded_value.ndim - len(shape[1:]))
        value = padded_value[tuple(map(slice, value_shape))].reshape(shape[1:])
        return PerRun(np.broadcast_to(value, shape))

    if component.code is not None:
        raise make_error("user-defined code")
    return restore_value(component.settings, [])
