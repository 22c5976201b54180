"""The backends that launch a kernel. `GpuBackend` holds all the code that needs a GPU."""

import ctypes
import importlib
import itertools
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from jax.extend.backend import backends as get_jax_backends

from pmjax.engines.kernel.compilers import Compiler, HostCompiler, Nvrtc
from pmjax.engines.kernel.lane_arrays import WARP_SIZE

type Buffer = Any
"""Bytes in a backend's memory: a NumPy or CuPy array of uint8."""

type Launcher = Callable[[int, np.ndarray, Sequence[Buffer], Sequence[int]], None]
"""Launches the kernel, given the number of warps and its arguments in order: `Constants`, the pointers, the ints."""

_STREAMS_PER_DEVICE = 8  # CuPy keeps freed memory for each stream, so the streams are reused


class Backend(ABC):
    warp_size: ClassVar[int]

    needs_validation: ClassVar[bool]
    """Whether each new kernel is compared with the lanes engine before use, because CI cannot run this backend."""

    @abstractmethod
    def get_compiler(self) -> Compiler: ...

    @abstractmethod
    def load_kernel(self, binary: bytes) -> Launcher: ...

    @abstractmethod
    def get_processor_count(self) -> int: ...

    @abstractmethod
    def get_max_warps(self, scratch_bytes: int) -> int:
        """Return the maximum number of warps in a launch, if each needs `scratch_bytes` of global memory."""

    @abstractmethod
    def allocate(self, byte_count: int) -> Buffer: ...

    @abstractmethod
    def upload(self, array: np.ndarray) -> Buffer: ...

    @abstractmethod
    def download(self, buffer: Buffer) -> np.ndarray:
        """Wait for this thread's launches to finish, and return a copy of `buffer`."""


def _view_as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@dataclass(frozen=True)
class HostBackend(Backend):
    """Runs the kernel on the calling thread, as one warp of one lane."""

    warp_size = 1
    needs_validation = False

    def get_compiler(self) -> Compiler:
        return HostCompiler.from_environment()

    def load_kernel(self, binary: bytes) -> Launcher:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:  # private to this user
            path = Path(directory, "kernel.so")
            path.write_bytes(binary)
            kernel = ctypes.CDLL(str(path)).play

        def launch(warp_count: int, constants: np.ndarray, buffers: Sequence[Buffer], integers: Sequence[int]) -> None:
            kernel(constants.ctypes, *(buffer.ctypes for buffer in buffers), *integers)

        return launch

    def get_processor_count(self) -> int:
        return 1

    def get_max_warps(self, scratch_bytes: int) -> int:
        return 1

    def allocate(self, byte_count: int) -> Buffer:
        return np.empty(byte_count, np.uint8)

    def upload(self, array: np.ndarray) -> Buffer:
        return _view_as_bytes(array).copy()

    def download(self, buffer: Buffer) -> np.ndarray:
        return buffer.copy()


@dataclass(frozen=True)
class GpuBackend(Backend):
    """Runs the kernel on the CUDA device `device_id`, through CuPy.

    CuPy's current device and stream are thread-local, so each method selects them. Threads use different streams, so
    their kernels share the device. No memory is shared with JAX: CuPy allocates from what JAX has not reserved.
    """

    device_id: int
    warp_size = WARP_SIZE
    needs_validation = True

    def get_compiler(self) -> Nvrtc:
        return Nvrtc(self._get_device().compute_capability)

    def load_kernel(self, binary: bytes) -> Launcher:
        with self._get_device(), tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "kernel.cubin")
            path.write_bytes(binary)
            kernel = _import_cupy().RawModule(path=str(path)).get_function("play")  # reads the file immediately

        def launch(warp_count: int, constants: np.ndarray, buffers: Sequence[Buffer], integers: Sequence[int]) -> None:
            with self._select_stream():  # CuPy passes a NumPy array of size 1 by value, and a Python int as 64 bits
                kernel((warp_count,), (WARP_SIZE,), (constants, *buffers, *map(np.int32, integers)))

        return launch

    def get_processor_count(self) -> int:
        return self._get_device().attributes["MultiProcessorCount"]

    def get_max_warps(self, scratch_bytes: int) -> int:
        if not scratch_bytes:
            return 2**24
        with self._get_device() as device:
            free_bytes = device.mem_info[0] + _import_cupy().get_default_memory_pool().free_bytes()
        return max(1, min(free_bytes // 2 // scratch_bytes, 32 * self.get_processor_count()))

    def allocate(self, byte_count: int) -> Buffer:
        with self._select_stream():
            return _import_cupy().empty(byte_count, np.uint8)

    def upload(self, array: np.ndarray) -> Buffer:
        with self._select_stream():  # the copy blocks, because another thread's stream may read it
            return _import_cupy().asarray(_view_as_bytes(array), blocking=True)

    def download(self, buffer: Buffer) -> np.ndarray:
        with self._select_stream():
            return buffer.get()

    @contextmanager
    def _select_stream(self) -> Iterator[None]:
        with self._get_device(), _get_stream(self.device_id, _THREAD_STREAM.index):
            yield

    def _get_device(self) -> Any:
        return _import_cupy().cuda.Device(self.device_id)


class _ThreadStream(threading.local):
    """`index` is the stream of the calling thread. Threads take the streams in rotation."""

    _indices = itertools.cycle(range(_STREAMS_PER_DEVICE))

    def __init__(self) -> None:
        self.index = next(self._indices)


_THREAD_STREAM = _ThreadStream()


@cache
def _get_stream(device_id: int, index: int) -> Any:
    """Return stream `index` of the device `device_id`, which must be the current device."""
    return _import_cupy().cuda.Stream(non_blocking=True)


def _import_cupy() -> Any:
    import cupy

    return cupy


def get_platform_unsupported_reason(platform: str) -> str | None:
    """Return why kernels cannot be compiled for or launched on this machine's `platform`, or None if they can."""
    if platform == "cpu":
        return HostCompiler.from_environment().get_unsupported_reason()
    if platform == "gpu":
        return _get_gpu_unsupported_reason()
    return f"The kernel engine runs on NVIDIA GPUs and on CPUs, not on a {platform}."


def _get_gpu_unsupported_reason() -> str | None:
    device_ids = []
    for backend_name, client in get_jax_backends().items():
        gpus = [device for device in client.local_devices() if device.platform == "gpu"]
        if gpus and backend_name != "cuda":  # ROCm and oneAPI devices also report the platform "gpu"
            return f"The kernel engine needs an NVIDIA GPU, and JAX's GPU backend is {backend_name!r}."
        device_ids += [device.local_hardware_id for device in gpus]
    for module, package in ("cupy", "CuPy"), ("cuda.bindings.nvrtc", "cuda-bindings"):
        try:
            importlib.import_module(module)
        except ImportError:
            return f"On a GPU the kernel engine needs {package}, which cannot be imported. Install pmjax's cuda extra."
    from cuda.bindings import nvrtc

    try:
        _, supported_architectures = nvrtc.nvrtcGetSupportedArchs()
        architectures = [GpuBackend(device_id).get_compiler().architecture for device_id in device_ids]
    except RuntimeError as error:  # the NVRTC library is missing, or the driver is too old for CuPy
        return f"The kernel engine cannot initialise NVRTC or CuPy ({error})."
    for architecture in architectures:
        if int(architecture) not in supported_architectures:
            return f"The installed NVRTC cannot compile for this GPU's architecture, sm_{architecture}."
    return None
