"""The kernel engine: each call of `advance` is one launch of a generated kernel."""

import math
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

import jax
import numpy as np

from pmjax.engines.interface import Arrays, Block, Engine, Program, balance_block_size
from pmjax.engines.kernel.backends import Backend, Buffer, GpuBackend, HostBackend, Launcher
from pmjax.engines.kernel.compilers import Compiler
from pmjax.engines.kernel.expressions import UnsupportedPrimitiveError
from pmjax.engines.kernel.source import Kernel, generate_kernel
from pmjax.engines.kernel.tensors import Struct
from pmjax.engines.kernel.validation import KernelValidation
from pmjax.util.cache import read_cached, write_cached
from pmjax.util.keyed_lock import KeyedLock

_MAX_BLOCK_RUNS = {"cpu": 2**10, "gpu": 2**20}
_MAX_BLOCK_BYTES = 2**29  # JAX reserves three quarters of a GPU's memory
_MAX_CALL_BYTES = 2**27  # of snapshots, and of the script
_SCHEDULERS_PER_PROCESSOR = 4

_COMPILE_LOCKS = KeyedLock()
_LAUNCHERS: WeakKeyDictionary[Kernel, dict[Backend, Launcher]] = WeakKeyDictionary()


class KernelEngine(Engine):
    name = "kernel"

    @staticmethod
    def get_unsupported_reason(program: Program) -> str | None:
        """Return why no kernel can be generated for `program`, or None if one can."""
        try:
            generate_kernel(program)
        except UnsupportedPrimitiveError as error:
            return str(error)
        return None

    def choose_block_size(self, program: Program, run_count: int, worker_count: int, platform: str) -> int:
        kernel = generate_kernel(program)
        per_run_structs = kernel.hoisted.per_run, kernel.state, kernel.snapshot, kernel.totals
        bytes_per_run = sum(struct.dtype.itemsize for struct in per_run_structs)
        max_size = min(_MAX_BLOCK_RUNS[platform], _MAX_BLOCK_BYTES // bytes_per_run)
        return balance_block_size(run_count, worker_count, max(1, max_size))

    def choose_sweep_block_size(self, program: Program, is_packed: bool, platform: str) -> int:
        run_count = 64 if platform == "cpu" else _get_saturating_run_count(generate_kernel(program))
        return self.choose_block_size(program, run_count, 1, platform)

    def create_block(
        self,
        program: Program,
        inputs: Arrays,
        runs: np.ndarray,
        device: jax.Device,
        state: Arrays | None = None,
        width: int | None = None,
        input_rows: np.ndarray | None = None,
    ) -> Block:
        """Return a block without padding. One kernel serves every number of runs, so `width` has no effect."""
        kernel = generate_kernel(program)
        if device.platform == "cpu":
            return KernelBlock(kernel, HostBackend(), inputs, runs, device, state, input_rows)
        try:
            jax_device = jax.local_devices(backend="cpu")[0]
        except RuntimeError:  # JAX_PLATFORMS excludes the CPU
            jax_device = device
        return KernelBlock(kernel, GpuBackend(device.local_hardware_id), inputs, runs, jax_device, state, input_rows)


def _get_saturating_run_count(kernel: Kernel) -> int:
    """Return about how many runs a large GPU executes concurrently."""
    if kernel.scope == "Thread":
        return 2**12 if kernel.has_warp_loop else 2**14
    return 2**8 if kernel.global_scratch_bytes else 2**10


class KernelBlock(Block):
    """A block in a backend's memory. `jax_device` computes the hoisted constants and the validation's reference.

    Attributes:
        launcher: the loaded kernel. The first call of `advance` sets it.
        runs_per_warp: how many runs each warp executes at once.
    """

    def __init__(
        self,
        kernel: Kernel,
        backend: Backend,
        inputs: Arrays,
        runs: np.ndarray,
        jax_device: jax.Device,
        state: Arrays | None = None,
        input_rows: np.ndarray | None = None,
    ) -> None:
        run_count = len(runs)
        input_rows = np.arange(run_count) if input_rows is None else input_rows
        self.launcher: Launcher | None = None
        self._kernel = kernel
        self._backend = backend
        self._inputs = inputs
        self._input_rows = input_rows
        self._jax_device = jax_device
        self._run_count = run_count
        self._needs_start = state is None

        self._constants, *tables = kernel.hoisted.compute_structs(inputs, int(input_rows.max()) + 1, jax_device)
        self._tables = [backend.upload(array) for array in (*tables, np.int32(input_rows), np.int32(runs))]
        if state is None:
            self._states = self._allocate_structs(kernel.state, run_count)
        else:
            self._states = backend.upload(kernel.state.pack(state, run_count))
        self._totals = self._allocate_structs(kernel.totals, run_count)

        # A warp serialises its runs' divergent branches and rare loops, so it gets few runs until the GPU is full.
        warps_per_scheduler = 2 if kernel.has_warp_loop else 1
        concurrent_warps = backend.get_processor_count() * _SCHEDULERS_PER_PROCESSOR * warps_per_scheduler
        self.runs_per_warp = min(math.ceil(run_count / concurrent_warps), kernel.get_max_runs(backend.warp_size))
        max_warps = backend.get_max_warps(kernel.global_scratch_bytes)
        self._warp_count = min(math.ceil(run_count / self.runs_per_warp), max_warps)
        self._scratch = backend.allocate(self._warp_count * kernel.global_scratch_bytes)

        script_varies = kernel.program.script_varies
        row_bytes = kernel.script_row.dtype.itemsize
        if any(script_varies):
            row_bytes += run_count * kernel.per_run_script_row.dtype.itemsize
        self.max_rounds = max(1, min(2**20, _MAX_CALL_BYTES // row_bytes)) if script_varies else 2**31 - 1
        self.max_segments = max(1, min(2**10, _MAX_CALL_BYTES // (run_count * kernel.snapshot.dtype.itemsize)))

    def advance(self, boundaries: np.ndarray, script: Arrays) -> Arrays:
        self.launcher = self.launcher or self._get_launcher(script)
        segment_count = len(boundaries) - 1
        script_structs = self._pack_script(script, int(boundaries[-1] - boundaries[0]))
        call_inputs = [self._backend.upload(array) for array in (boundaries.astype(np.int32), *script_structs)]
        snapshots = self._allocate_structs(self._kernel.snapshot, self._run_count * segment_count)
        # The arguments are in the order of the kernel's signature in c/play.cu.
        buffers = [*self._tables, *call_inputs, self._states, snapshots, self._totals, self._scratch]
        integers = [self._run_count, self.runs_per_warp, segment_count, int(self._needs_start)]
        self.launcher(self._warp_count, self._constants, buffers, integers)
        self._needs_start = False
        return self._download_structs(self._kernel.snapshot, snapshots, self._run_count, segment_count)

    def get_totals(self) -> Arrays:
        return self._download_structs(self._kernel.totals, self._totals, self._run_count)

    def get_state(self) -> Arrays:
        return self._download_structs(self._kernel.state, self._states, self._run_count)

    def _pack_script(self, script: Arrays, round_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the shared rows [rounds] and the per-run rows [rounds, runs]. A struct without members has none."""
        flagged_arrays = list(zip(script, self._kernel.program.script_varies, strict=True))
        shared = [array for array, varies in flagged_arrays if not varies]
        per_run = [array.swapaxes(0, 1) for array, varies in flagged_arrays if varies]
        return (
            self._kernel.script_row.pack(shared, round_count if shared else 0),
            self._kernel.per_run_script_row.pack(per_run, round_count if per_run else 0, self._run_count),
        )

    def _allocate_structs(self, struct: Struct, count: int) -> Buffer:
        return self._backend.allocate(count * struct.dtype.itemsize)

    def _download_structs(self, struct: Struct, buffer: Buffer, *shape: int) -> Arrays:
        return struct.unpack(self._backend.download(buffer).view(struct.dtype).reshape(shape))

    def _get_launcher(self, script: Arrays) -> Launcher:
        """Return the kernel from memory, from the disk cache, or newly built. Only a validated kernel is cached."""
        with _COMPILE_LOCKS.acquire(self._kernel):  # threads that need the same kernel wait for one compilation
            launchers = _LAUNCHERS.setdefault(self._kernel, {})
            if self._backend not in launchers:
                compiler = self._backend.get_compiler()
                key = compiler.get_cache_key(self._kernel.source)
                binary = read_cached(key)
                if binary is None:
                    binary = self._build_kernel(compiler, script)
                    write_cached(key, binary)
                launchers[self._backend] = self._backend.load_kernel(binary)
            return launchers[self._backend]

    def _build_kernel(self, compiler: Compiler, script: Arrays) -> bytes:
        """Return the kernel's binary, validated if the backend needs that."""
        kernel = self._kernel
        if not self._backend.needs_validation:
            return compiler.compile(kernel.source)
        with ThreadPoolExecutor(1) as pool:  # NVRTC and XLA compile concurrently
            compilation = pool.submit(compiler.compile, kernel.source)
            validation = KernelValidation(kernel.program, self._inputs, self._input_rows, script, self._jax_device)
        binary = compilation.result()
        block = KernelBlock(kernel, self._backend, validation.inputs, validation.runs, self._jax_device)
        block.launcher = self._backend.load_kernel(binary)
        block.runs_per_warp = kernel.get_max_runs(self._backend.warp_size)
        validation.validate(block)
        return binary
