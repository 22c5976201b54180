"""The record of the cases that a study with `skip_unsupported` left out."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pmjax.results.captions import format_count
from pmjax.results.cases import Results, group_by

if TYPE_CHECKING:
    import xarray

SKIPPED_FILENAME = "skipped.csv"

type SkippedCase = Mapping[str, Any]
"""The coordinates of a case, and the learner's error message under "reason"."""

_ATTRIBUTE = "skipped"
_MAX_LISTED_LEARNERS = 10


def attach_skipped(dataset: "xarray.Dataset", skipped: Sequence[SkippedCase]) -> "xarray.Dataset":
    """Return `dataset` with `skipped`, if there are any, in its attributes."""
    return dataset.assign_attrs({_ATTRIBUTE: json.dumps(skipped)}) if skipped else dataset


def read_skipped(results: Results) -> list[SkippedCase]:
    """Return the distinct skipped cases in the attributes of the Datasets among `results`."""
    items = results if isinstance(results, list | tuple) else [results]
    documents = [getattr(item, "attrs", {}).get(_ATTRIBUTE, "[]") for item in items]
    cases = [case for document in documents for case in json.loads(document)]
    return list({json.dumps(case): case for case in cases}.values())


def describe_skipped(skipped: Sequence[SkippedCase]) -> str:
    """Return the number of skipped cases of each learner, with the first reason. It is empty if there are none."""
    if not skipped:
        return ""
    lines = [f"Skipped {format_count(len(skipped), 'case')} in which the learner does not support the game:"]
    groups = group_by(skipped, lambda case: case["learner"])
    for cases in groups[:_MAX_LISTED_LEARNERS]:
        first = cases[0]
        names = [name for name in first if name not in ("learner", "environment", "reason")]
        location = ", ".join(f"{name}={first[name]}" for name in names)
        case_count = format_count(len(cases), "case")
        lines.append(f"  {first['learner']}: {case_count}, first at {location}. {first['reason']}")
    if len(groups) > _MAX_LISTED_LEARNERS:
        lines.append(f"  and {len(groups) - _MAX_LISTED_LEARNERS:,} more learners")
    return "\n".join(lines)
