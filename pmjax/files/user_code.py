"""Imports of `module:Class` from the user's Python files, and attribution of errors to that code."""

import importlib
import inspect
import itertools
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType, ModuleType

from pmjax.util.errors import InputError
from pmjax.util.names import format_suggestion

_VALIDATION_HOOKS = ("validate", "check", "for_game")

# By search directories: the modules that were found in them, and the hashes of their files.
_module_cache: dict[tuple[str, ...], tuple[dict[str, ModuleType], list[int]]] = {}
_user_packages: set[str] = set()


def load_object(name: str, base_directory: Path) -> object:
    """Return the object `module:attribute`, imported from `base_directory`, the working directory or `sys.path`."""
    module_name, _, attribute_path = name.partition(":")
    module_name = module_name.removesuffix(".py")
    attributes = attribute_path.split(".")
    if not all(part.isidentifier() for part in module_name.split(".") + attributes):
        raise InputError(f"Cannot read {name!r}. Write module:Class, or package.module:Class.")
    directories = tuple(dict.fromkeys(str(directory.resolve()) for directory in (base_directory, Path())))
    target: object = _import_module(module_name, directories)
    for attribute in attributes:
        if not hasattr(target, attribute):
            choices = [key for key, _ in inspect.getmembers(target, callable) if not key.startswith("_")]
            owner = getattr(target, "__file__", None) or module_name
            raise InputError(f"{owner} has no {attribute!r}. {format_suggestion(attribute, choices)}")
        target = getattr(target, attribute)
    return target


def is_user_error(error: BaseException) -> bool:
    """Return whether `error` is an `InputError`, or a `ValueError` from the user's code. Others are bugs in pmjax."""
    return isinstance(error, InputError) or (isinstance(error, ValueError) and locate_user_error(error) is not None)


def locate_user_error(error: BaseException) -> str | None:
    """Return the file and line at which user code raised `error`, directly or in a library other than pmjax, or None.

    User code is a package that `load_object` imported, or a validation hook that is defined outside pmjax.
    """
    innermost_first = reversed(list(traceback.walk_tb(error.__traceback__)))
    frames = list(itertools.takewhile(lambda entry: _get_package_name(entry[0]) != "pmjax", innermost_first))
    for frame, line_number in frames:
        is_hook = frame is frames[-1][0] and frame.f_code.co_name in _VALIDATION_HOOKS
        if is_hook or _get_package_name(frame) in _user_packages:
            return f"{frame.f_code.co_filename}, line {line_number}"
    return None


def _get_package_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _import_module(name: str, directories: tuple[str, ...]) -> ModuleType:
    importlib.invalidate_caches()
    package_name = name.partition(".")[0]
    local_spec = PathFinder.find_spec(package_name, directories)
    loaded_module = sys.modules.get(package_name)
    if local_spec and local_spec.origin and loaded_module and not _is_in_directories(loaded_module, directories):
        raise InputError(f"{local_spec.origin} has the name of another module that is in use. Rename the file.")
    _user_packages.add(package_name)
    try:
        with _isolate_imports(directories):
            return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise InputError(
                f"There is no module {name!r} in {' or '.join(directories)}, and none is installed. "
                "Write module:Class for your own code, and name:key=value for an argument."
            ) from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        location = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        raise InputError(f"Importing {name!r} failed{location}: {type(error).__name__}: {error}") from error


@contextmanager
def _isolate_imports(directories: tuple[str, ...]) -> Iterator[None]:
    """Search `directories` first, and afterwards remove the modules found there from `sys.modules`.

    As a result two studies can each have a module of the same name, an edited file is imported again, and cloudpickle
    sends the code to Dask workers by value.
    """
    cached_modules, cached_hashes = _module_cache.get(directories, ({}, []))
    previous_names = set(sys.modules)
    previous_path = sys.path
    previous_bytecode_flag = sys.dont_write_bytecode
    if cached_hashes == _hash_sources(cached_modules):
        for name, module in cached_modules.items():
            if name.partition(".")[0] not in previous_names:
                sys.modules[name] = module
    sys.path = [*directories, *sys.path]
    sys.dont_write_bytecode = True  # bytecode timestamps miss a second edit within one second
    try:
        yield
    finally:
        new_packages = {name for name in sys.modules.keys() - previous_names if "." not in name}
        local_packages = {name for name in new_packages if _is_in_directories(sys.modules[name], directories)}
        modules = {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in local_packages
        }
        _module_cache[directories] = modules, _hash_sources(modules)
        _user_packages.update(local_packages)
        sys.path = previous_path
        sys.dont_write_bytecode = previous_bytecode_flag


def _is_in_directories(module: ModuleType, directories: tuple[str, ...]) -> bool:
    """Return whether the top-level module or package `module` is directly inside one of `directories`."""
    paths = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    return any(path and str(Path(path).parent.resolve()) in directories for path in paths)


def _hash_sources(modules: dict[str, ModuleType]) -> list[int]:
    files = [Path(str(module.__file__)) for module in modules.values() if getattr(module, "__file__", None)]
    return [hash(file.read_bytes()) if file.exists() else 0 for file in files]
