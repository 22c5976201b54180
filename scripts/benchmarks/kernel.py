"""The size of each learner's kernel as NVRTC compiles it. No GPU is needed.

The instruction count is that of the loop over rounds, as disassembled. Without inner loops and branches that is what a
round executes. With them it is only the length of the code, and is marked with a star. The float64 share counts
the instructions that compute in float64 or convert from or to it, which most consumer GPUs execute slowly.
"""

import re
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cuda.pathfinder import find_nvidia_binary_utility
from markdown_table import print_table

import pmjax as pm
from benchmarks.cases import EASY_PRICING, STOCHASTIC, make_decreasing_distribution, make_learner_case
from pmjax.engines.kernel.compilers import Nvrtc
from pmjax.learners import LEARNERS

INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/")  # begins with its address
FLOAT64_INSTRUCTION = re.compile(r"\bD(ADD|MUL|FMA|SETP|MNMX)\b|\.F64\b|\.R(CP|SQ)64H\b")

# Each function returns `(game, learner, environment)`. On 5×5, "bobw" uses the interior-point solver.
CASES = {
    **{name: partial(make_learner_case, name) for name in LEARNERS},
    "bobw_projected_gradient": lambda: (EASY_PRICING, pm.BOBW(solver="projected_gradient"), STOCHASTIC),
    "bobw_60_arms": lambda: (pm.games.bandit(60), pm.BOBW(), pm.Bernoulli(np.linspace(0.3, 0.7, 60))),
    "bobw_100_prices": lambda: (
        pm.games.dynamic_pricing(100, 40),
        pm.BOBW(),
        pm.Stochastic(make_decreasing_distribution(100)),
    ),
}


class KernelStatistics(NamedTuple):
    instruction_count: int
    float64_count: int
    has_inner_loops: bool
    register_count: int
    stack_bytes: int  # for each thread
    shared_bytes: int  # for each warp
    compile_seconds: float


def disassemble_cubin(cubin):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([find_nvidia_binary_utility("nvdisasm"), "--print-code", path], text=True)


def find_loops(listing):
    """Return the indices of the first and last instruction of each loop, found by its backward branch."""
    label_indices = {}
    loops = []
    instruction_index = 0
    for line in listing[: listing.rindex("EXIT")].splitlines():  # subroutines follow the last EXIT
        if label := re.match(r"(\.L\w+):", line):
            label_indices[label[1]] = instruction_index
        elif INSTRUCTION.match(line):
            branch = re.search(r"BRA.*\((\.L\w+)\)", line)
            if branch and branch[1] in label_indices:
                loops.append((label_indices[branch[1]], instruction_index))
            instruction_index += 1
    return loops


def measure_kernel(source, architecture):
    compiler = Nvrtc(architecture, (*Nvrtc.options, "--ptxas-options=-v", "--no-cache"))
    start_time = time.process_time()
    cubin, log = compiler.compile_with_log(source)
    compile_seconds = time.process_time() - start_time
    listing = disassemble_cubin(cubin)
    loops = find_loops(listing)
    for _ in "runs", "segments", "rounds":  # each is the longest loop inside the previous one
        first, last = max(loops, key=lambda loop: loop[1] - loop[0])
        loops = [loop for loop in loops if first < loop[0] and loop[1] < last]
    matches = [re.search(rf"(\d+) {unit}", log) for unit in ("registers", "bytes stack frame", "bytes smem")]
    sizes = [int(match[1]) if match else 0 for match in matches]
    instructions = [line for line in listing.splitlines() if INSTRUCTION.match(line)][first : last + 1]
    float64_count = sum(bool(FLOAT64_INSTRUCTION.search(line)) for line in instructions)
    return KernelStatistics(len(instructions), float64_count, bool(loops), *sizes, compile_seconds)


def measure_kernels(names=None):
    """Print a row for each of `names`, which are keys of `CASES`. By default, for all."""
    rows = []
    for name in names or CASES:
        size = measure_kernel(pm.kernel_source(*CASES[name]()), "90")
        marker = "*" if size.has_inner_loops else ""
        instructions = f"{size.instruction_count:,}{marker}", f"{size.float64_count / size.instruction_count:.0%}"
        rows.append(
            [name, *instructions, size.register_count, size.stack_bytes, size.shared_bytes, size.compile_seconds]
        )
    header = ["learner", "instructions", "float64", "registers", "stack bytes", "shared bytes", "seconds to compile"]
    print_table("Kernels for sm_90, at 5×5 unless named otherwise", header, rows)
