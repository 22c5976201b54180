"""Distribution of jobs over one thread per core or device."""

import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from contextlib import closing

import jax

from pmjax.util.errors import InputError
from pmjax.util.progress import ProgressBar

type Devices = jax.Device | Sequence[jax.Device] | str | None

# Python raises KeyboardInterrupt only in the main thread, and a signal delivered to another thread does not wake it.
_POLL_SECONDS = 0.1


def run_in_thread_pool[T](
    jobs: Sequence[T],
    run_job: Callable[[T, jax.Device], Generator[int]],
    workers: list[jax.Device],
    bar: ProgressBar,
    wait: bool,
) -> None:
    """Run `jobs` in a thread pool with one thread for each entry of `workers`.

    Args:
        run_job: a generator function that yields increments of `bar`. It is closed early after an error or Ctrl-C.
        wait: whether every generator must be closed before an exception reaches the caller.
    """
    queued_jobs = iter(jobs[len(workers) :])
    cancelled = threading.Event()
    lock = threading.Lock()

    def run_worker(device: jax.Device, job: T | None) -> None:
        while job is not None and not cancelled.is_set():
            with closing(run_job(job, device)) as increments:
                for increment in increments:
                    if cancelled.is_set():
                        return
                    if increment:  # the bar measures its rate from its first update
                        with lock:
                            bar.update(increment)
            with lock:
                job = next(queued_jobs, None)

    pool = futures.ThreadPoolExecutor(len(workers))
    try:
        pending = {pool.submit(run_worker, device, job) for device, job in zip(workers, jobs, strict=False)}
        while pending:
            completed, pending = futures.wait(pending, _POLL_SECONDS, futures.FIRST_EXCEPTION)
            for future in completed:
                future.result()
    finally:
        cancelled.set()
        pool.shutdown(wait=wait)


def call_in_background[T](function: Callable[[], T]) -> Generator[int, None, T]:
    """Return `function()` from another thread, yielding 0 while it runs. Closing the generator abandons the call."""
    pool = futures.ThreadPoolExecutor(1)
    future = pool.submit(function)
    pool.shutdown(wait=False)
    while not futures.wait([future], _POLL_SECONDS).done:
        yield 0
    return future.result()


def get_worker_devices(devices: Devices = None) -> list[jax.Device]:
    """Return the device of each worker thread. A single CPU device gets one thread per core."""
    try:
        selected = jax.local_devices(backend=devices) if devices is None or isinstance(devices, str) else devices
    except RuntimeError as error:
        raise InputError(f"devices is {devices!r}, which JAX cannot find: {error}") from None
    selected = list(selected) if isinstance(selected, list | tuple) else [selected]
    if not selected or not all(isinstance(device, jax.Device) for device in selected):
        raise InputError(f"devices is {devices!r}. Give a platform such as 'cpu', or devices from jax.devices().")
    if len(selected) == 1 and selected[0].platform == "cpu":
        return selected * (os.process_cpu_count() or 1)
    return selected
