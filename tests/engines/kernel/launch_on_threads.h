// Appended to a kernel's source. Reads a launch from standard input, runs it, and writes the buffers to standard output.
#include <stdio.h>
#include <stdlib.h>

#include <utility>

static const int ARGUMENT_COUNT = 16;
static long warp_count, sizes[ARGUMENT_COUNT];
static char* arguments[ARGUMENT_COUNT];

// Converts to the parameter type that the kernel declares. A by-value argument must have that type's size.
struct Argument {
  int i;
  template <class T> operator T*() const { return (T*)arguments[i]; }
  operator const Constants&() const { return read_value<Constants>(); }
  operator int() const { return read_value<int>(); }
  template <class T> const T& read_value() const {
    if (sizes[i] != sizeof(T)) fprintf(stderr, "Argument %d has %ld bytes.\n", i, sizes[i]), exit(1);
    return *(T*)arguments[i];
  }
};
template <size_t... i> static void call_kernel(std::index_sequence<i...>) { play(Argument{i}...); }

static void* run_lane(void* lane_index) {
  for (int warp = 0; warp < warp_count; warp++) {
    threadIdx.x = long(lane_index);
    blockIdx.x = warp;
    gridDim.x = warp_count;
    call_kernel(std::make_index_sequence<ARGUMENT_COUNT>());
    __syncwarp();
  }
  return 0;
}

int main() {
  long count;
  fread(&warp_count, 8, 1, stdin);
  fread(&count, 8, 1, stdin);
  fread(sizes, 8, count, stdin);
  for (int i = 0; i < count; i++) fread(arguments[i] = (char*)malloc(sizes[i]), 1, sizes[i], stdin);
  pthread_t threads[LANES];
  for (pthread_barrier_t& barrier : barriers) pthread_barrier_init(&barrier, 0, LANES);
  for (long i = 0; i < LANES; i++) pthread_create(threads + i, 0, run_lane, (void*)i);
  for (pthread_t thread : threads) pthread_join(thread, 0);
  for (int i = 0; i < count; i++) fwrite(arguments[i], 1, sizes[i], stdout);
}
