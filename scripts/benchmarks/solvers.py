"""The two solvers of the exploration program, side by side: the table of docs/solver.md."""

import numpy as np
from markdown_table import format_cell

import pmjax as pm
from benchmarks.cases import make_decreasing_distribution
from benchmarks.kernel import measure_kernel
from benchmarks.timing import time_call
from pmjax.ftrl.exo.selection import select_method
from pmjax.util.errors import InputError

HORIZON = 10_000
SEEDS_BY_PRICE_COUNT = {2: 128, 5: 128, 8: 32, 12: 16, 20: 8, 50: 2, 100: 1}
SOLVERS = "interior_point", "projected_gradient"
HEADER = "prices", "solver", "µs a round", "first call, s", "steps a round", "unconverged", "registers", "stack bytes"


def print_markdown_row(cells):
    print("|", " | ".join(map(format_cell, cells)), "|", flush=True)


def measure_simulation(case, seeds):
    """Return the microseconds of a round, the seconds of the first call, and the steps and failures of the solver."""
    _, first_call_seconds = time_call(pm.simulate, *case, 1, seeds, progress=False)
    result, seconds = time_call(pm.simulate, *case, HORIZON, seeds, progress=False)
    steps_per_round = np.mean(result.totals["steps_per_round"])
    unconverged_count = np.sum(result.totals["unconverged_rounds"])
    return [1e6 * seconds / (HORIZON * seeds), first_call_seconds, steps_per_round, unconverged_count]


def measure_kernel_resources(case):
    """Return the registers and the stack bytes of a thread on sm_90, or blanks if the kernel engine refuses `case`."""
    try:
        source = pm.kernel_source(*case)
    except InputError:
        return ["", ""]
    statistics = measure_kernel(source, "90")
    return [statistics.register_count, statistics.stack_bytes]


def benchmark_solvers():
    print(f"\n**BOBWLocal on easy pricing, {HORIZON:,} rounds; the default solver is in bold**\n")
    print_markdown_row(HEADER)
    print_markdown_row(["---"] * len(HEADER))
    for price_count, seeds in SEEDS_BY_PRICE_COUNT.items():
        game = pm.games.easy_pricing(price_count)
        environment = pm.Stochastic(make_decreasing_distribution(price_count))
        default_method = select_method("auto", game, price_count, False, pm.BOBWLocal().tolerance)
        for solver in SOLVERS:
            try:
                method = select_method(solver, game, price_count, False, pm.BOBWLocal().tolerance)
            except InputError:
                continue  # the game is above this solver's size limit
            case = game, pm.BOBWLocal(solver=solver), environment
            name = f"**{solver}**" if method == default_method else solver
            print_markdown_row([price_count, name, *measure_simulation(case, seeds), *measure_kernel_resources(case)])
