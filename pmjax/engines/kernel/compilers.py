"""Compilation of a kernel's source: by NVRTC for a GPU, which need not be present, or by g++ for the host."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from pmjax.util.digest import compute_digest
from pmjax.util.jax_compat import describe_device


class Compiler(ABC):
    @abstractmethod
    def compile(self, source: str) -> bytes: ...

    @abstractmethod
    def get_version(self) -> object:
        """Return what determines the binary, other than the source and this object's fields."""

    def get_cache_key(self, source: str) -> str:
        return compute_digest([self, self.get_version(), source])


@dataclass(frozen=True)
class Nvrtc(Compiler):
    """NVIDIA's runtime compiler, for the compute capability `architecture`, such as "90".

    The default `options` flush float32 denormals to 0, as XLA does on a CPU, and select the fast float32 division that
    `c/numbers.h` refines. They allow no reassociation, so compensated sums are preserved.
    """

    architecture: str
    options: tuple[str, ...] = ("--std=c++17", "-w", "--ftz=true", "--prec-div=false")

    def compile(self, source: str) -> bytes:
        return self.compile_with_log(source)[0]

    def compile_with_log(self, source: str) -> tuple[bytes, str]:
        """Return the cubin and the compiler's log."""
        from cuda.bindings import nvrtc

        options = [option.encode() for option in (f"--gpu-architecture=sm_{self.architecture}", *self.options)]
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"play.cu", 0, [], [])

        def read_output(get_size: Any, get_content: Any) -> bytes:
            _, size = get_size(program)
            content = bytearray(size)
            get_content(program, content)
            return bytes(content)

        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = read_output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                raise RuntimeError(
                    f"NVRTC could not compile the kernel ({status.name}). Use engine='lanes'.\n{log[:2000]}"
                )
            return read_output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def get_version(self) -> object:
        from cuda.bindings import nvrtc

        return nvrtc.nvrtcVersion()[1:]


@dataclass(frozen=True)
class HostCompiler(Compiler):
    command: tuple[str, ...]

    @classmethod
    def from_environment(cls) -> HostCompiler:
        """Return the compiler named by `$CXX`, or else g++, with the options in `$CXXFLAGS`."""
        executable = os.environ.get("CXX") or "g++"
        options = "-std=c++17 -O2 -fno-strict-aliasing -fno-math-errno -w -shared -fPIC"
        return cls(tuple(shlex.split(f"{executable} {options} {os.environ.get('CXXFLAGS', '')}")))

    def get_unsupported_reason(self) -> str | None:
        if shutil.which(self.command[0]):
            return None
        return f"On a CPU the kernel engine needs a C++ compiler, and {self.command[0]} was not found. Set $CXX to one."

    def compile(self, source: str) -> bytes:
        with tempfile.TemporaryDirectory() as directory:
            binary_path = Path(directory, "kernel.so")
            command = [*self.command, "-x", "c++", "-", "-o", str(binary_path)]
            process = subprocess.run(command, input=source, text=True, capture_output=True)
            if process.returncode:
                raise RuntimeError(f"{self.command[0]} could not compile the kernel:\n{process.stderr[:2000]}")
            return binary_path.read_bytes()

    def get_version(self) -> object:
        version = subprocess.run([*self.command, "--version"], capture_output=True).stdout
        return version, platform.platform(), describe_device(jax.devices("cpu")[0])  # -march=native depends on the CPU
