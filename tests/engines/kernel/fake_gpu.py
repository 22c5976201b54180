"""A fake GPU: the part of CuPy's interface that pmjax uses, implemented by host threads under a sanitiser."""

import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from pmjax.engines.kernel import backends
from pmjax.engines.kernel.compilers import HostCompiler

PROLOGUE = Path(__file__).with_name("warp_of_threads.h").read_text()
EPILOGUE = Path(__file__).with_name("launch_on_threads.h").read_text()
DEVICE_ID = 1  # not CuPy's default, so that a call which fails to select the device is detected
SANITIZER_OPTIONS = {"TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0", "ASAN_OPTIONS": "detect_leaks=0"}

current_device = threading.local()


@dataclass(frozen=True)
class SanitizingCompiler(HostCompiler):
    def compile(self, source):
        return super().compile(PROLOGUE + source + EPILOGUE)


class FakeDevice:
    compute_capability = "90"
    attributes = {"MultiProcessorCount": 1}
    mem_info = 2**30, 2**32

    def __init__(self, device_id):
        self.id = device_id

    def __enter__(self):
        current_device.id = self.id
        return self

    def __exit__(self, *_):
        current_device.id = 0


class FakeStream:
    """A stream of the device that is current when it is created."""

    def __init__(self, *, non_blocking):
        self.device_id = current_device.id

    def __enter__(self):
        assert current_device.id == self.device_id
        current_device.stream = self

    def __exit__(self, *_):
        current_device.stream = None


class FakeDeviceArray:
    """Device memory. It is not a NumPy array, so host code cannot read it by mistake."""

    def __init__(self, array, blocking):
        assert current_device.id == DEVICE_ID
        self.content = array.tobytes()
        self.pending_stream = None if blocking else current_device.stream  # has unfinished work that writes the array

    def get(self):
        assert self.pending_stream in (None, current_device.stream)
        return np.frombuffer(self.content, np.uint8).copy()


class FakeRawModule:
    def __init__(self, *, path):
        self.path = path

    def get_function(self, name):
        assert (name, current_device.id) == ("play", DEVICE_ID)
        self.binary = Path(self.path).read_bytes()
        return self.launch_kernel

    def launch_kernel(self, grid, block, arguments):
        """As in CuPy, a NumPy array is passed by value and must have size 1, and a Python int takes 64 bits."""
        assert (block, current_device.id) == ((32,), DEVICE_ID)
        assert all(isinstance(x, FakeDeviceArray) or np.size(x) == 1 for x in arguments)
        contents = [x.content if isinstance(x, FakeDeviceArray) else np.asarray(x).tobytes() for x in arguments]
        sizes = [len(content) for content in contents]
        request = np.int64([*grid, len(contents), *sizes]).tobytes() + b"".join(contents)
        with tempfile.TemporaryDirectory() as directory:
            executable = Path(directory, "kernel")
            executable.write_bytes(self.binary)
            executable.chmod(0o700)
            process = subprocess.run(
                [executable], input=request, capture_output=True, timeout=600, env=SANITIZER_OPTIONS
            )
        if process.returncode:
            raise RuntimeError(process.stderr.decode()[:3000])
        for argument, stop, size in zip(arguments, np.cumsum(sizes), sizes, strict=True):
            if isinstance(argument, FakeDeviceArray):
                argument.content = process.stdout[stop - size : stop]
                argument.pending_stream = current_device.stream


FAKE_CUPY = SimpleNamespace(
    RawModule=FakeRawModule,
    asarray=FakeDeviceArray,
    empty=lambda size, dtype: FakeDeviceArray(np.full(size, 0xFF, dtype), blocking=True),
    cuda=SimpleNamespace(Device=FakeDevice, Stream=FakeStream),
    get_default_memory_pool=lambda: SimpleNamespace(free_bytes=lambda: 0),
)


def make_fake_gpu(monkeypatch, sanitizer="thread"):
    options = "-std=c++17 -O0 -w -pthread -fno-sanitize-recover=all"
    compiler = SanitizingCompiler(("g++", *options.split(), f"-fsanitize={sanitizer}"))
    monkeypatch.setitem(sys.modules, "cupy", FAKE_CUPY)
    monkeypatch.setattr(backends, "Nvrtc", lambda architecture: compiler)
    return backends.GpuBackend(DEVICE_ID)
