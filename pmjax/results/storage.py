"""Results as an xarray Dataset, saved to netCDF and loaded from a file or a directory."""

import io
import json
import re
import warnings
from pathlib import Path
from urllib.parse import quote

import numpy as np
import xarray as xr

from pmjax.results.cases import Results
from pmjax.results.joining import collect_cases, is_dataset
from pmjax.results.layout import add_case_index, build_dataset, check_format_version, drop_case_index, normalize_dataset
from pmjax.results.serialization import KEY
from pmjax.results.skipped import attach_skipped, read_skipped
from pmjax.results.sweep_directory import open_sweep
from pmjax.util.errors import FailedRunsWarning, InputError
from pmjax.util.input_files import PathLike, wrap_file_errors
from pmjax.util.output_files import MANIFEST_FILENAME, RESULT_FILENAME, prepare_output_path, write_atomically
from pmjax.util.progress import show_spinner

LAZY_BYTES = 2**28

_NETCDF_NAME = re.compile(r"\w[^/\x00-\x1f\x7f]*(?<!\s)")
_ESCAPED_NAMES = "escaped_names"
_CORRUPT_FILE = "is damaged, or is not a netCDF file that pmjax wrote. Restore a copy, or run the simulation again."


@show_spinner("joining results")
def to_dataset(results: Results) -> xr.Dataset:
    """Join a Result, a Dataset or a list of those into one Dataset, in the layout of `load_results`.

    All cases must have the same number of seeds, and those of one horizon the same checkpoints. Results of several
    horizons get the coordinate "horizon", and are NaN at each other's checkpoints.

    Cases that would have the same name are distinguished by what differs between them:

    - Games get their arguments or a number, as in `game #2`.
    - Learners and environments get their fields, as in `stochastic(distribution=[0.45, 0.55])`. A long array is rounded
      to four digits or replaced by its digest.
    - User-defined code gets a number, as in `adaptive #2`, and is never compared as paired. The digest of the code
      covers the traced program for one game, horizon and library version, and otherwise the bytecode and the variables
      that it references, but not a file that it reads. Files from pmjax 0.2 and earlier have no digests, so their cases
      stay separate from newer results of user-defined code.
    - A different `seed=` adds the coordinate "random_seed", and any other difference the coordinate "case_variant".

    A Dataset may have been selected from, reordered, transposed or joined by xarray, if it keeps "seed" and "round".
    `xarray.concat` along "case" and `xarray.merge` need Datasets with the same grid parameters. `xarray.concat` along
    "seed" pools the runs of cases that differ only in `seed=`. xarray keeps only the first Dataset's attributes, so
    call this function after such a join before you read "settings" or "case_id".

    A run that occurs twice is rejected, because it would shrink the standard error. To resample on purpose, renumber
    the runs with `.assign_coords(seed=...)`. Runs and rounds that xarray has padded or masked are rejected here and by
    `save_results`, and omitted by summaries, plots and fits.

    >>> import pmjax as pm
    >>> game, environment = pm.games.apple_tasting(), pm.Stochastic([0.4, 0.6])
    >>> result = pm.simulate(game, pm.Uniform(), environment, horizon=1000, seeds=8)
    >>> to_dataset([result]).regret.dims
    ('case', 'seed', 'round')
    """
    if is_dataset(results):
        return normalize_dataset(results)
    cases = collect_cases(results)
    for dataset in filter(is_dataset, results if isinstance(results, list | tuple) else []):
        names = [name for name, variable in dataset.items() if "seed" not in variable.dims]
        if names:
            raise InputError(f"Only variables along 'seed' are joined, so {names} would be lost. Drop them first.")
    return attach_skipped(build_dataset(cases).load(), read_skipped(results))


@show_spinner("saving results")
def save_results(results: Results, path: PathLike, overwrite: bool = False) -> None:
    """Write a Result, a Dataset or a list of those to one netCDF file, atomically.

    The file is netCDF-4 in the layout of `load_results`, with plain coordinates along "case" and a checksum on each
    numeric array, so any netCDF reader opens it. A recorded name that netCDF forbids, such as "train/loss", is
    percent-encoded, and `load_results` restores it. Floats of 16 bits are stored as float32. Use this function instead
    of xarray's `to_netcdf`, which cannot write the MultiIndex of the cases.

    >>> import pmjax as pm
    >>> game, environment = pm.games.apple_tasting(), pm.Stochastic([0.4, 0.6])
    >>> result = pm.simulate(game, pm.Uniform(), environment, horizon=1000, seeds=8)
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save_results([result], f"{directory}/apples.nc")
    """
    dataset = _escape_names(drop_case_index(to_dataset(results))).drop_encoding().compute()
    output_path = prepare_output_path(path, overwrite)
    for name, variable in dataset.variables.items():
        if variable.dtype == np.float16 or variable.dtype.name == "bfloat16":  # netCDF has no 16-bit floats
            dataset[name] = variable.astype(np.float32)
    checksums = {name: {"fletcher32": True} for name, x in dataset.variables.items() if x.dtype.kind in "biuf"}
    content = io.BytesIO()
    with xr.backends.H5NetCDFStore.open(content, mode="w", lock=False) as store:  # to_netcdf would import all of Dask
        dataset.dump_to_store(store, encoding=checksums)
    write_atomically(output_path, content.getbuffer())


def load_results(path: PathLike, *, lazy: bool | None = None, partial: bool = False) -> xr.Dataset:
    """Open a netCDF file, or the directory of a run or a sweep.

    "regret" has the dimensions (case, seed, round). Select cases by game, learner, environment or grid parameter, as
    in `.sel(learner="bobw")`. Failed runs are NaN, which xarray's `mean` skips, so loading any gives a warning.
    Opening results never imports or runs code that they name. Another process may have the file open.

    A quantity that a case lacks is NaN. In a game with fewer actions than another, the extra actions have count 0 and
    probability NaN. A recorded quantity whose name is that of a coordinate gets a prefix, as in "recorded_action".
    These are the coordinates along "case":

    - "game", "learner" and "environment" hold names. A learner's name includes the fields that are not defaults.
    - Each grid parameter holds its value, or NaN where it does not apply. A list is text, such as "[0.4, 0.6]".
    - "horizon" exists if there are several horizons.
    - "case_id" is the index of the case in the attribute "settings".
    - "case_composition" is `Result.composition`, or empty.
    - "case_key", which also has the dimension "seed", carries each case's settings through xarray's operations. It is
      not stored in files. Drop it before you export a Dataset by other means than `save_results`.

    The attribute "format_version" is 1. The other attributes are JSON:

    - "settings" has "games", each in full, and "cases". A case has its id, coordinates, game (an index), learner,
      environment, horizon, seeds, seed, record, engine, composition if any, "components" (labels, grid points and
      digests of code) and, in a sweep, the numbers of its "experiments". A replayed log and `per_run` values appear as
      their shape and digest, and a function as its name. Files from pmjax 0.2 have no id, composition or components,
      and those from 0.1 also have no engine.
    - "versions" has the versions of pmjax, Python, JAX, jaxlib, NumPy, SciPy and xarray. A joined case that other
      versions computed has its own "versions" in "settings".
    - "skipped" has the coordinates and the "reason" of each case that a study skipped. It is absent if there is none.

    >>> import pmjax as pm
    >>> game, environment = pm.games.apple_tasting(), pm.Stochastic([0.4, 0.6])
    >>> result = pm.simulate(game, pm.Uniform(), environment, horizon=1000, seeds=8)
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     result.save(f"{directory}/apples.nc")
    ...     loaded = load_results(f"{directory}/apples.nc")
    >>> loaded.regret.sel(learner="uniform", round=1000).size
    8

    Args:
        lazy: read values only when they are used. By default, for results above 256 MiB.
        partial: load the finished cases of a sweep that is still running, or was stopped.

    Raises:
        InputError: if a file is corrupt, or has a newer format version.
    """
    with wrap_file_errors(path) as source, show_spinner("loading results"):
        if (source / MANIFEST_FILENAME).is_file():
            dataset = open_sweep(source, partial)
        elif source.is_dir() and not (source / RESULT_FILENAME).exists():
            raise InputError(
                f"holds neither {RESULT_FILENAME} nor {MANIFEST_FILENAME}. Pass the --out directory of a run or sweep."
            )
        else:
            dataset = _open_netcdf(source / RESULT_FILENAME if source.is_dir() else source)
        try:
            failed_count = int(dataset["failed"].sum())
            if not (dataset.nbytes > LAZY_BYTES if lazy is None else lazy):
                with dataset:
                    dataset.load()
        except OSError, RuntimeError, KeyError:
            raise InputError(_CORRUPT_FILE) from None
    if failed_count:
        warnings.warn(
            f"{failed_count:,} of the {dataset['failed'].size:,} runs in {path} failed, and their regret is NaN. "
            "xarray's mean skips them unless it gets skipna=False. The variable 'failed' marks them.",
            FailedRunsWarning,
            stacklevel=2,
        )
    return dataset


def _open_netcdf(path: Path) -> xr.Dataset:
    path.open("rb").close()  # a missing or unreadable file raises its own OSError
    try:
        # HDF5's locks would refuse a file that another process has open. It takes none on a Python file object.
        try:
            stored = xr.open_dataset(path, engine="h5netcdf")
        except OSError:
            stored = xr.open_dataset(path.open("rb"), engine="h5netcdf")
        version = int(stored.attrs["format_version"])
    except Exception:  # HDF5 reports corruption with many exception classes
        raise InputError(_CORRUPT_FILE) from None
    check_format_version(version)
    if KEY in stored.variables:
        raise InputError("was written by xarray, which keeps the settings of one Dataset only. Use save_results.")
    try:
        dataset = add_case_index(_restore_names(stored))
    except OSError, LookupError, ValueError:
        raise InputError(_CORRUPT_FILE) from None
    dataset.set_close(stored.close)
    return dataset


def _escape_names(dataset: xr.Dataset) -> xr.Dataset:
    """Percent-encode the names of variables and dimensions that netCDF forbids, and list them in an attribute."""
    invalid_names = [str(x) for x in (*dataset.variables, *dataset.dims) if not _NETCDF_NAME.fullmatch(str(x))]
    if not invalid_names:
        return dataset
    escaped = {name: f"escaped_{quote(name, safe='')}" for name in invalid_names}
    return dataset.rename(escaped).assign_attrs({_ESCAPED_NAMES: json.dumps(escaped)})


def _restore_names(dataset: xr.Dataset) -> xr.Dataset:
    escaped = json.loads(dataset.attrs.pop(_ESCAPED_NAMES, "{}"))
    return dataset.rename({stored_name: name for name, stored_name in escaped.items()})
