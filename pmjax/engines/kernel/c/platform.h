// ---- The platform: CUDA, or its emulation on the host. A thread block is one warp of LANES threads. ----

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

#ifdef __CUDACC__

#define LANES 32
#define KERNEL extern "C" __global__ void __launch_bounds__(LANES, MIN_RESIDENT_WARPS)
#define INLINE static __device__ __forceinline__
#define BY_VALUE(T) const __grid_constant__ T
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define FLUSH_DENORMALS  // NVRTC's --ftz option does this

#else

#include <math.h>
#include <string.h>
#define KERNEL extern "C" void
#define INLINE static inline
#define BY_VALUE(T) const T&
#define UNROLL
#define NO_UNROLL

#ifndef LANES  // A grid of one warp of one lane. A test can define these names first, to emulate a wider warp.
#define LANES 1
#define __shared__
static const struct { int x; } threadIdx = {0}, blockIdx = {0}, gridDim = {1};
INLINE void __syncwarp() {}
INLINE u32 __ballot_sync(u32, bool vote) { return vote; }
template <class T> INLINE T __shfl_sync(u32, T x, int) { return x; }
#endif

INLINE int __ffs(u32 x) { return __builtin_ffs(x); }
INLINE int __popcll(u64 x) { return __builtin_popcountll(x); }
INLINE int __clzll(u64 x) { return x ? __builtin_clzll(x) : 64; }
template <class T> INLINE T rsqrt(T x) { return 1 / sqrt(x); }

template <class T> INLINE T erfinv(T y) {  // Winitzki's approximation, then Halley's method
  const double magnitude = fabs(double(y));
  if (!(magnitude < 1)) return magnitude == 1 ? y * INFINITY : NAN;
  const double log_term = log1p(-magnitude * magnitude);
  const double offset = 4.33 + log_term / 2;
  double x = magnitude < 1e-3 ? magnitude : sqrt(sqrt(offset * offset - log_term / 0.147) - offset);
  for (int i = 0; i < 3; i++) {
    const double error = magnitude < 0.5 ? erf(x) - magnitude : (1 - magnitude) - erfc(x);
    x -= error / (M_2_SQRTPI * exp(-x * x) + x * error);
  }
  return copysign(x, y);
}

#ifdef __SSE__  // Flush denormals to 0 while the kernel runs, as XLA does.
struct FlushDenormals {
  const u32 saved_mxcsr = __builtin_ia32_stmxcsr();
  FlushDenormals() { __builtin_ia32_ldmxcsr(saved_mxcsr | 0x8040); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved_mxcsr); }
};
#define FLUSH_DENORMALS const FlushDenormals flush_guard
#else
#define FLUSH_DENORMALS
#endif

#endif

#define LANE int(threadIdx.x % LANES)
#define SYNC __syncwarp()

// Loops over i = 0, ..., n - 1. The last divides the iterations among the lanes.
#define UNROLLED(i, n) UNROLL for (int i = 0; i < (n); i++)
#define SERIAL(i, n) for (int i = 0; i < (n); i++)
#define LANE_STRIDED(i, n) NO_UNROLL for (int i = LANE; i < (n); i += LANES)

// LANE_STRIDED, unrolled: a lane keeps entry i of a lane array at the index `slot` of its own registers. LANE_SLOTS
// writes only such an array, so it needs no branch: the surplus lanes of the last slot repeat the last entry.
#define SLOT_COUNT(n) (((n) + LANES - 1) / LANES)
#define LANE_UNROLLED(i, n) UNROLLED(slot, SLOT_COUNT(n)) if (const int i = slot * LANES + LANE; i < (n))
#define LANE_SLOTS(i, n) UNROLLED(slot, SLOT_COUNT(n)) if (const int i = minimum(slot * LANES + LANE, (n) - 1); true)

// The XOR distances of a butterfly reduction, after which lane 0 has the total of the first n lanes.
#define BUTTERFLY(distance, n) UNROLL for (int distance = LANES / 2; distance; distance /= 2) if (distance < (n))

// Loops over the lanes whose `vote` is true. All lanes execute every iteration.
#define FOR_EACH_VOTING_LANE(lane, vote) \
  for (int votes = __ballot_sync(~0u, vote), lane; (lane = __ffs(votes) - 1) >= 0; votes &= u32(votes) - 1)

template <class T> INLINE T read_lane(T x, int lane) { return T(__shfl_sync(~0u, +x, lane)); }

// An inclusive scan, LANES entries at a time: calls write(j, the combination of read(0) to read(j)) for each j < n.
template <int n, class T, class Read, class Write, class Combine>
INLINE void scan_in_warp(T identity, Read read, Write write, Combine combine) {
  T prefix = identity;
  NO_UNROLL for (int j = LANE; j - LANE < n; j += LANES) {
    T x = j < n ? read(j) : identity;
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
      const T left = read_lane(x, (LANE + LANES - distance) % LANES);
      if (LANE >= distance) x = combine(left, x);
    }
    x = combine(prefix, x);
    if (j < n) write(j, x);
    prefix = read_lane(x, LANES - 1);
  }
}

// The two execution scopes, as template arguments of the functions in linalg.h.
struct Thread {
  static const int size = 1;
  INLINE int lane() { return 0; }
  INLINE void sync() {}
};
struct Warp {
  static const int size = LANES;
  INLINE int lane() { return LANE; }
  INLINE void sync() { SYNC; }
};
