"""Selection of the engine that runs a program."""

import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pmjax.engines.interface import Engine, Program
from pmjax.engines.lanes.engine import LanesEngine
from pmjax.util.errors import InputError
from pmjax.util.names import check_names


@dataclass(frozen=True)
class Target:
    """The devices that execute a program: those of this machine with the JAX platform name `platform`."""

    platform: str

    def get_kernel_unsupported_reason(self) -> str | None:
        """Return why no kernel can be compiled for or launched on the devices, or None if one can."""
        from pmjax.engines.kernel.backends import get_platform_unsupported_reason

        return get_platform_unsupported_reason(self.platform)


LOCAL_CPU = Target("cpu")


def check_engine_name(name: str | None) -> None:
    """Raise an InputError unless `name` is None or the name of an engine."""
    if name is not None:
        check_names("engine", [name], ["lanes", "kernel"])


def choose_engine(name: str | None, program: Program, target: Target) -> Engine:
    """Return the engine called `name`. With None, return the kernel engine on a GPU that supports it, else lanes."""
    check_engine_name(name)
    if name == "lanes" or (name is None and target.platform != "gpu"):
        return LanesEngine()
    from pmjax.engines.kernel.engine import KernelEngine

    reason = target.get_kernel_unsupported_reason() or KernelEngine.get_unsupported_reason(program)
    if reason is None:
        return KernelEngine()
    if name is not None:
        raise InputError(f"{reason} Use engine='lanes'.")
    _warn_once(f"{reason} Falling back to the lanes engine, which is slower on a GPU.")
    return LanesEngine()


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, skip_file_prefixes=(str(Path(__file__).parents[1]),))
