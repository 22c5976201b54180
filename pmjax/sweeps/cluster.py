"""Run packs on a Dask cluster. A task advances one pack and returns its files' contents, so workers need no disk."""

import io
import pickle
import queue
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax

from pmjax.engines.choice import Target
from pmjax.results.sweep_directory import UNITS_DIRECTORY, decode_unit, write_unit
from pmjax.run.programs import TracedSimulation
from pmjax.sweeps.identity import compute_program_digest
from pmjax.sweeps.packs import Pack, PackedBatch
from pmjax.sweeps.units import Job
from pmjax.util.errors import InputError
from pmjax.util.progress import ProgressBar

_TASKS_PER_THREAD = 4  # enough that no worker waits for the client, and few enough to bound the scheduler's memory
_POLL_SECONDS = 0.5  # for workers that join
_RESUME_ADVICE = "The finished work is saved: run the same sweep again to resume."


@dataclass(frozen=True)
class WorkerTarget(Target):
    """The devices of a Dask worker, as that worker reported them."""

    kernel_unsupported_reason: str | None = None

    def get_kernel_unsupported_reason(self) -> str | None:
        return self.kernel_unsupported_reason


def request_worker_target(client: Any) -> WorkerTarget:
    """Return the target of one of the workers of `client`. If there is no worker, wait for one."""
    with _convert_connection_errors():
        return client.submit(inspect_worker, pure=False).result()


def inspect_worker() -> WorkerTarget:
    """On a worker, return the description of the device that `advance_pack` uses."""
    platform = jax.local_devices()[0].platform
    reason = Target(platform).get_kernel_unsupported_reason()
    return WorkerTarget(platform, reason and f"A Dask worker reports: {reason}")


def connect_to_scheduler(address: str) -> Any:
    """Return a `distributed.Client` of the scheduler at `address`."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A scheduler needs Dask. Install it with: pip install 'dask[distributed]'") from None
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {address!r} ({error}). Give the address that 'dask scheduler' prints."
        ) from None


def run_on_cluster(client: Any, packs: list[Pack], directory: Path, save_every: float, bar: ProgressBar) -> None:
    """Run `packs` to the horizon in tasks of `save_every` seconds, and write each task's result to `directory`.

    A task carries all of its data. If it depended on another task, the scheduler would prefer that task's worker.
    """
    import cloudpickle

    queued_packs = deque(packs)
    serialized_programs: dict[str, bytes] = {}
    running: dict[Any, Pack] = {}
    completed: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def submit_task(pack: Pack, contents: list[bytes]) -> None:
        job = pack[0].job
        program_key = job.digests["program"]
        if program_key not in serialized_programs:
            serialized_programs[program_key] = cloudpickle.dumps(job)
        arguments = serialized_programs[program_key], cloudpickle.dumps(pack), contents, save_every
        future = client.submit(advance_pack, *arguments, pure=False, priority=int(pack[0].t > 0))
        running[future] = pack
        future.add_done_callback(completed.put)

    def start_packs() -> None:
        max_tasks = _TASKS_PER_THREAD * max(1, sum(client.nthreads().values()))
        while queued_packs and len(running) < max_tasks:
            pack = queued_packs.popleft()
            submit_task(pack, [(directory / UNITS_DIRECTORY / unit.name).read_bytes() for unit in pack if unit.t])

    def save_result(future: Any) -> None:
        t, contents = future.result()
        pack = running.pop(future)
        future.release()
        for unit, content in zip(pack, contents, strict=True):
            write_unit(directory, unit.name, content)
            bar.update((t - unit.t) * len(unit.runs))
        if t < pack[0].job.simulation.horizon:
            submit_task([unit._replace(t=t) for unit in pack], contents)

    try:
        with _convert_connection_errors():
            while queued_packs or running:
                if queued_packs:
                    start_packs()
                with suppress(queue.Empty):
                    save_result(completed.get(timeout=_POLL_SECONDS))
    finally:
        for future in running:
            future.release()


@contextmanager
def _convert_connection_errors() -> Iterator[None]:
    """Raise a ConnectionError in place of Dask's errors for lost workers or a lost scheduler."""
    from distributed import KilledWorker
    from distributed.comm import CommClosedError

    try:
        yield
    except KilledWorker:
        message = f"Several workers died on one block; they may have run out of memory. {_RESUME_ADVICE}"
        raise ConnectionError(message) from None
    except CancelledError, CommClosedError:
        raise ConnectionError(f"The Dask scheduler disconnected or cancelled the work. {_RESUME_ADVICE}") from None


def advance_pack(
    serialized_program: bytes, serialized_pack: bytes, contents: list[bytes], seconds: float
) -> tuple[int, list[bytes]]:
    """On a worker, advance a pack for `seconds`. Return its round and the new content of each unit's file.

    Args:
        serialized_program: a job with the pack's program, the same for all the packs of that program.
        contents: of the units' files, or an empty list if the units have not started.
    """
    pack: Pack = _deserialize_object(serialized_pack)
    pack[0].job.simulation.traced = _trace_job(serialized_program)
    checkpoints = [decode_unit(unit.name, io.BytesIO(content)) for unit, content in zip(pack, contents, strict=False)]
    batch = PackedBatch.from_checkpoints(pack, checkpoints)
    for _ in batch.execute_rounds(jax.local_devices()[0], seconds):
        pass
    return batch.t, batch.encode_units()


@lru_cache(maxsize=32)
def _trace_job(serialized_job: bytes) -> TracedSimulation:
    """Return the job's program, traced once on each worker. Raise an InputError if it differs from the client's."""
    job: Job = _deserialize_object(serialized_job)
    if compute_program_digest(job.simulation) != job.program_digest:
        raise InputError(
            f"A worker, with JAX {jax.__version__}, would run other code for {job.simulation.setup.learner.label} than "
            "this machine. Give the workers the same versions of pmjax, JAX and your own modules, and restart them."
        )
    return job.simulation.traced


def _deserialize_object(content: bytes) -> Any:
    try:
        return pickle.loads(content)
    except ImportError as error:
        raise InputError(f"A worker cannot import {error.name}. Install it there, or use Client.upload_file.") from None
