// Prepended to a kernel's source. 32 host threads emulate the lanes of a warp, and run the warps in sequence.
#include <pthread.h>
#include <string.h>

#define LANES 32
#define __shared__ static
static thread_local struct { int x; } threadIdx, blockIdx, gridDim;
static pthread_barrier_t barriers[2];
static thread_local int barrier_index;
static unsigned long long lane_values[LANES];

// Two barriers alternate. With one, ThreadSanitizer would order a lane that wakes late after the others' next step.
static void __syncwarp() { pthread_barrier_wait(barriers + (barrier_index ^= 1)); }

// CUDA's shuffles and votes wait for all lanes but order no memory, so ThreadSanitizer must not count them as barriers.
#ifdef __SANITIZE_THREAD__
extern "C" void AnnotateIgnoreSyncBegin(const char*, int), AnnotateIgnoreSyncEnd(const char*, int);
static void wait_for_lanes() {
  AnnotateIgnoreSyncBegin("", 0);
  __syncwarp();
  AnnotateIgnoreSyncEnd("", 0);
}
#else
static void wait_for_lanes() { __syncwarp(); }
#endif

template <class T> static T __shfl_sync(unsigned, T x, int lane) {
  unsigned long long bits = 0;
  memcpy(&bits, &x, sizeof x);
  __atomic_store_n(lane_values + threadIdx.x, bits, __ATOMIC_RELAXED);
  wait_for_lanes();
  bits = __atomic_load_n(lane_values + lane, __ATOMIC_RELAXED);
  wait_for_lanes();
  memcpy(&x, &bits, sizeof x);
  return x;
}

static unsigned __ballot_sync(unsigned, bool vote) {
  unsigned votes = 0;
  __atomic_store_n(lane_values + threadIdx.x, vote, __ATOMIC_RELAXED);
  wait_for_lanes();
  for (int lane = 0; lane < LANES; lane++) votes |= __atomic_load_n(lane_values + lane, __ATOMIC_RELAXED) << lane;
  wait_for_lanes();
  return votes;
}
