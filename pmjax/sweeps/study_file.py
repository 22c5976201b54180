"""Reading of study files, and the keys whose numbers need more than TOML's or JSON's parsing."""

import re
from typing import Any

from pmjax.files.documents import read_document
from pmjax.files.values import FloatLiteral
from pmjax.util.errors import InputError
from pmjax.util.input_files import PathLike, wrap_file_errors

SCALAR_COUNT_KEYS = ("horizon", "seeds", "seed", "block", "budget")
COUNT_KEYS = (*SCALAR_COUNT_KEYS, "checkpoints", "lengths")  # their values often have thousands separators
DISTRIBUTION_KEYS = ("distribution", "distributions")


def read_study_file(path: PathLike) -> dict[str, Any]:
    """Return the keys and values of a TOML or JSON study. Probabilities keep their digits, as `FloatLiteral`."""
    document = read_document(path, parse_float=FloatLiteral)
    with wrap_file_errors(path):
        return _convert_float_literals("", document)


def reject_ambiguous_count(key: str, text: str) -> None:
    """Raise an `InputError` for a count such as "100.000", whose point could be a thousands separator."""
    if re.fullmatch(r"[1-9]\d?\d?\.\d\d0", text):
        raise InputError(
            f"{key} is {text}, which could be {float(text):g} or {text.replace('.', '')}. Write one of those."
        )


def _convert_float_literals(key: str, value: Any) -> Any:
    """Return `value` with each `FloatLiteral` outside a distribution as a plain float, after checking the counts."""
    if isinstance(value, dict):
        return {name: _convert_float_literals(key if name == "per_run" else name, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_convert_float_literals(key, item) for item in value]
    if not isinstance(value, FloatLiteral) or key in DISTRIBUTION_KEYS:
        return value
    if key in COUNT_KEYS:
        reject_ambiguous_count(key, value.text)
    return float(value)
