"""Paths of input files, and error messages that name the file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pmjax.util.errors import InputError

type PathLike = str | os.PathLike[str]


@contextmanager
def wrap_file_errors(path: PathLike) -> Iterator[Path]:
    """Yield `path` with `~` expanded, and report input and I/O errors as an `InputError` that starts with `path`."""
    try:
        yield Path(path).expanduser()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or error}). Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8').") from None
    except InputError as error:
        error.args = (f"{path}: {error}",)
        raise
