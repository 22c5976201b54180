// ---- The program. ----

$structs

// Runs rounds boundaries[0] to boundaries[segment_count] - 1 of every run, with a snapshot after each segment.
KERNEL play(
    BY_VALUE(Constants) constants,                       // shared by all runs, and read uniformly by all lanes
    const Tables* __restrict__ tables,                   // the other constants that all runs share
    const PerRunConstants* __restrict__ all_per_run,     // [rows of the inputs]
    const i32* __restrict__ input_rows,                  // [runs], indices of all_per_run
    const i32* __restrict__ run_numbers,                 // [runs]; they key the random bits
    const i32* __restrict__ boundaries,                  // [segments + 1]
    const ScriptRow* __restrict__ script,                // [rounds]
    const PerRunScriptRow* __restrict__ per_run_script,  // [rounds, runs]
    State* states,                                       // [runs]
    Snapshot* __restrict__ snapshots,                    // [runs, segments]
    Totals* __restrict__ all_totals,                     // [runs]
    char* global_scratch,                                // each warp's scratch, if it exceeds shared memory
    int run_count, int runs_per_warp, int segment_count, int needs_start) {
  FLUSH_DENORMALS;
  $scratch
  for (int first_row = blockIdx.x * runs_per_warp; first_row < run_count; first_row += gridDim.x * runs_per_warp) {
    // Surplus lanes duplicate the warp's runs, so that the warp stays converged. Only a run's first lane writes output.
    const int run_slot = LANE % minimum(runs_per_warp, run_count - first_row);
    const int row = first_row + run_slot;
    const bool is_leader = run_slot == LANE;
    const i32 run = run_numbers[row];
    const PerRunConstants* const per_run = all_per_run + input_rows[row];
    State* const state = states + row;
    Totals* const totals = all_totals + row;
    $declare
    if (needs_start) {
      $start
    } else {
      $load
    }
    SERIAL(segment, segment_count) {
      NO_UNROLL for (i32 t = boundaries[segment], end = boundaries[segment + 1]; t < end; t++) {
        const ScriptRow* const script_row = script + (t - boundaries[0]);
        const PerRunScriptRow* const per_run_script_row = per_run_script + (i64(t - boundaries[0]) * run_count + row);
        $round
      }
      Snapshot* const snapshot = snapshots + (i64(row) * segment_count + segment);
      $snapshot
    }
    SYNC;
    $finish
  }
}
