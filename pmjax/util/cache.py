"""The on-disk cache of compiled code. A missing, corrupt or unusable cache only causes recompilation.

Entries are unpickled or loaded as shared libraries, so neither they nor their directory may be another user's to write.
"""

import hashlib
import os
import stat
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

MAX_BYTES = 2**28

_SUFFIX = ".pmjax-compiled"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read_cached(key: str) -> bytes | None:
    """Return the content stored under `key`, or None if it is missing, corrupt or writable by another user."""
    path = _get_entry_path(key)
    try:
        if not _is_private(path.parent.stat()):
            return None
        with path.open("rb") as stream:
            if not _is_private(os.fstat(stream.fileno())):  # the open file, which cannot be swapped after the check
                return None
            entry = stream.read()
    except OSError:
        return None
    with suppress(OSError):
        path.touch(0o600)  # eviction goes by modification time
    content = entry[_CHECKSUM_BYTES:]
    return content if entry[:_CHECKSUM_BYTES] == _compute_checksum(key, content) else None


def write_cached(key: str, content: bytes) -> None:
    """Store `content` under `key` atomically, then evict the least recently used entries beyond `MAX_BYTES`."""
    path = _get_entry_path(key)
    directory = path.parent
    with suppress(OSError):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(directory.stat()):
            warnings.warn(
                f"Compiled programs are not cached, because another user owns or can write to {str(directory)!r}. "
                "Remove its group and other write permissions, or set PMJAX_CACHE to a private directory.",
                RuntimeWarning,
                stacklevel=1,
            )
            return
        # The mode is 0o600 whatever the umask. With the suffix, a killed process's temporary file is evicted too.
        with tempfile.NamedTemporaryFile(suffix=_SUFFIX, dir=directory, delete=False) as stream:
            stream.write(_compute_checksum(key, content) + content)
        Path(stream.name).replace(path)
        _evict_oldest(directory)


def _evict_oldest(directory: Path) -> None:
    statuses = {path: path.stat() for path in directory.glob(f"*{_SUFFIX}")}
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime, reverse=True):
        total_bytes += statuses[path].st_size
        if total_bytes > MAX_BYTES:
            path.unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    """Return whether the current user owns a file or directory, and no other user has permission to write to it."""
    if os.name != "posix":  # Windows reports neither; its default cache directory is inside the user's profile
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _get_entry_path(key: str) -> Path:
    return Path(os.environ.get("PMJAX_CACHE") or user_cache_path("pmjax")).expanduser() / (key + _SUFFIX)


def _compute_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
