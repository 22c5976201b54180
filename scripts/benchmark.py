"""Time pmjax beside baselines, and print the tables of docs/speed.md.

Each benchmark runs in a new process with an empty compilation cache, pinned to its number of cores. Rates exclude the
first call, which compiles. It needs Linux and the test extra. With no argument, every benchmark runs.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import jax
from benchmarks import arms, contexts, features, ids, kernel, regularizers, sensitivity, simulation, solvers, sweeps

ONE_CORE_BENCHMARKS = {
    "closed-form": simulation.benchmark_closed_form,
    "environments": simulation.benchmark_environments,
    "scaling": simulation.benchmark_scaling,
    "conic": simulation.benchmark_conic,
    "solvers": solvers.benchmark_solvers,
    "regularizers": regularizers.benchmark_regularizers,
    "learners": simulation.benchmark_learners,
    "per-run": simulation.benchmark_per_run,
    "small-calls": simulation.benchmark_small_calls,
    "command-line": simulation.benchmark_command_line,
    "arms": arms.benchmark_arms,
    "contexts": contexts.benchmark_learners,
    "contexts-sizes": contexts.benchmark_sizes,
    "contexts-published": contexts.reproduce_published_regret,
    "ids": ids.benchmark_rate,
    "ids-sizes": ids.benchmark_sizes,
    "ids-published": ids.measure_published_form,
    "ids-random-games": ids.measure_random_games,
    "gradients": sensitivity.benchmark_gradients,
    "kernel": kernel.measure_kernels,
}
TWO_CORE_BENCHMARKS = {
    "cores": simulation.benchmark_cores,
    "features": features.benchmark_features,
    "sensitivity": sensitivity.benchmark_study,
    "score": sensitivity.benchmark_score,
    "searches": sensitivity.benchmark_searches,
    "coverage": sensitivity.measure_coverage,
    "sweep": sweeps.benchmark_grid,
    "sweep-games": sweeps.benchmark_games,
    "dask": sweeps.benchmark_dask,
}
BENCHMARKS = ONE_CORE_BENCHMARKS | TWO_CORE_BENCHMARKS


def run_benchmark(name, available_cores, **options):
    """Run one benchmark in a new process, which inherits this one's CPU affinity and environment variables."""
    core_count = 2 if name in TWO_CORE_BENCHMARKS else 1
    os.sched_setaffinity(0, available_cores[-core_count:])
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ.update(JAX_PLATFORMS="cpu", PMJAX_CACHE=cache_directory)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            executor.submit(BENCHMARKS[name], **options).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", choices=BENCHMARKS, metavar="NAME", help=", ".join(BENCHMARKS))
    learners_help = f"the rows of the kernel benchmark, all by default: {', '.join(kernel.CASES)}"
    parser.add_argument("--learners", nargs="+", choices=kernel.CASES, metavar="LEARNER", help=learners_help)
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__}, Python {sys.version.split()[0]}", flush=True)
    available_cores = sorted(os.sched_getaffinity(0))
    for name in arguments.benchmarks or BENCHMARKS:
        options = {"names": arguments.learners} if name == "kernel" else {}
        run_benchmark(name, available_cores, **options)


if __name__ == "__main__":
    main()
