"""Validation of a new GPU kernel: a few short runs, compared with the lanes engine on the CPU."""

import jax
import numpy as np

from pmjax.engines.interface import Arrays, Block, Program, select_rows
from pmjax.engines.lanes.engine import LanesEngine

_RUN_COUNT = 40  # one whole warp and part of another
_MIN_AGREEING_RUNS = 36  # nine in ten: rounding can flip a random draw, after which a run diverges
_SEGMENTS = (0, 1), (1, 4), (4, 12)  # the first and the end round of each launch


def find_agreeing_runs(actual: Arrays, expected: Arrays) -> np.ndarray:
    """Return bool [runs]: whether a run's entries agree in every array [runs, ...], within a solver's tolerance."""

    def compare_array(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
        is_close = np.isclose(actual, expected, rtol=1e-3, atol=1e-4 * scale, equal_nan=True)
        return is_close.reshape(len(expected), -1).all(axis=1)

    return np.all(list(map(compare_array, actual, expected, strict=True)), axis=0)


class KernelValidation:
    """Reference results from the lanes engine on `device`, which the constructor computes.

    The validation runs reuse the `inputs`, `input_rows` and `script` of a block's runs cyclically.

    Attributes:
        runs: the run numbers of the block to pass to `validate`.
        inputs: that block's inputs.
    """

    def __init__(
        self, program: Program, inputs: Arrays, input_rows: np.ndarray, script: Arrays, device: jax.Device
    ) -> None:
        self.runs = np.arange(_RUN_COUNT, dtype=np.int32)
        block_rows = self.runs % len(input_rows)
        self.inputs = select_rows(inputs, program.inputs_vary, input_rows[block_rows])
        self._script = select_rows(script, program.script_varies, block_rows)
        self._round_axes = [1 if varies else 0 for varies in program.script_varies]
        self._expected = self._collect_snapshots(LanesEngine().create_block(program, self.inputs, self.runs, device))

    def validate(self, block: Block) -> None:
        """Advance `block`, and raise RuntimeError unless nine in ten of its runs agree with the lanes engine's."""
        agreeing_count = find_agreeing_runs(self._collect_snapshots(block), self._expected).sum()
        if agreeing_count < _MIN_AGREEING_RUNS:
            raise RuntimeError(
                f"A new GPU kernel disagrees with the CPU in {_RUN_COUNT - agreeing_count} of {_RUN_COUNT} validation "
                "runs, so it was not used. Pass engine='lanes', and please report this with the output of "
                "pm.kernel_source(...)."
            )

    def _collect_snapshots(self, block: Block) -> Arrays:
        snapshots: list[np.ndarray] = []
        for boundaries in _SEGMENTS:
            arrays = zip(self._script, self._round_axes, strict=True)
            script = [np.take(array, np.arange(*boundaries), axis, mode="wrap") for array, axis in arrays]
            snapshots += block.advance(np.array(boundaries, np.int32), script)
        return snapshots
