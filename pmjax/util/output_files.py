"""Output files: atomic writes, directory locks, and protection of files that pmjax did not write."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pmjax.util.errors import InputError
from pmjax.util.input_files import PathLike

RESULT_FILENAME = "result.nc"
FIGURE_FILENAME = "regret.png"
SUMMARY_FILENAME = "summary.csv"
MANIFEST_FILENAME = "pmjax-sweep.json"

_TEMPORARY_FILENAME = ".pmjax-{}.tmp"
_LOCK_FILENAME = ".pmjax.lock"
_CHECKSUM_DIRECTORY = ".pmjax-checksums"


def write_atomically(path: Path, content: bytes | memoryview, durable: bool = True) -> None:
    """Replace `path` with `content` in one step. With `durable`, flush `content` to the disk first."""
    temporary_path = path.with_name(_TEMPORARY_FILENAME.format(uuid.uuid4().hex))
    try:
        with temporary_path.open("wb") as stream:
            stream.write(content)
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def prepare_output_path(path: PathLike, overwrite: bool) -> Path:
    """Return `path` with `~` expanded and its directory created. An existing file is an error unless `overwrite`."""
    file = Path(path).expanduser()
    if file.is_dir():
        raise InputError(f"{path} is a directory. Give the name of a file.")
    if file.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another path, or replace it with overwrite=True (--overwrite).")
    _create_directory(file.parent)
    return file


@contextmanager
def protect_output(path: PathLike, overwrite: bool) -> Iterator[Path]:
    """Yield the output file for the block to write, and then record its checksum.

    Without `overwrite`, an existing file may be replaced only if it still has the recorded checksum.
    """
    file = Path(path).expanduser()
    if file.is_file() and not (overwrite or is_unmodified_output(file)):
        raise InputError(
            f"{path} exists, and it has been modified or pmjax has no record of writing it. Choose another path, or "
            "replace it with --overwrite."
        )
    yield prepare_output_path(file, overwrite=True)
    checksum_file = prepare_output_path(_get_checksum_path(file), overwrite=True)
    write_atomically(checksum_file, _compute_checksum(file), durable=False)


def is_unmodified_output(file: Path) -> bool:
    """Return whether `file` exists with the content that was last written under `protect_output`."""
    checksum_file = _get_checksum_path(file)
    return file.is_file() and checksum_file.is_file() and checksum_file.read_bytes() == _compute_checksum(file)


@contextmanager
def lock_directory(path: PathLike) -> Iterator[Path]:
    """Create the directory `path` and yield it, holding a lock that excludes other pmjax processes.

    The operating system releases the lock when the process ends. On a file system without `flock`, the existence of
    the lock file is the lock, so a killed process can leave a stale one.
    """
    from filelock import FileLock, Timeout

    directory = Path(path).expanduser()
    _create_directory(directory)
    lock_file = directory / _LOCK_FILENAME
    try:
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another command is writing to {path}. Wait for it, or choose another directory. If no command is "
            f"running on any machine, delete the stale lock file {lock_file}."
        ) from None
    with lock:
        yield directory


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files that interrupted calls of `write_atomically` left in `directory`."""
    for file in directory.glob(_TEMPORARY_FILENAME.format("*")):
        file.unlink()


def _get_checksum_path(file: Path) -> Path:
    return file.parent / _CHECKSUM_DIRECTORY / f"{file.name}.sha256"


def _compute_checksum(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).hexdigest().encode()


def _create_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create output directory {str(directory)!r}: {error.strerror}.") from None
