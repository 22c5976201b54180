"""Zip archives of a JSON header and .npy arrays. Every member has a checksum, and nothing is pickled."""

import io
import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np


def pack_archive(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> bytes:
    """Return the bytes of an archive with `header` and `arrays`."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("header.json", json.dumps(header | {"arrays": list(arrays)}))
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return content.getvalue()


def unpack_archive(
    source: Path | io.BytesIO, array_names: Iterable[str] | None = None
) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
    """Return the header and the arrays in `array_names` (default: all), or None if `source` is missing or corrupt."""
    try:
        with zipfile.ZipFile(source) as archive:
            header = json.loads(archive.read("header.json"))
            keys = header["arrays"] if array_names is None else array_names
            return header, {key: np.load(io.BytesIO(archive.read(f"{key}.npy"))) for key in keys}
    except MemoryError:
        raise
    except Exception:  # zipfile reports corruption with many exception classes
        return None
