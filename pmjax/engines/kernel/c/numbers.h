// ---- Arithmetic with JAX's semantics, where C's differ or are undefined. ----

template <int bytes> struct IntegerTypes;
template <> struct IntegerTypes<1> { typedef i8 Signed; typedef u8 Unsigned; };
template <> struct IntegerTypes<2> { typedef i16 Signed; typedef u16 Unsigned; };
template <> struct IntegerTypes<4> { typedef i32 Signed; typedef u32 Unsigned; };
template <> struct IntegerTypes<8> { typedef i64 Signed; typedef u64 Unsigned; };
template <class T> using Signed = typename IntegerTypes<sizeof(T)>::Signed;
template <class T> using Unsigned = typename IntegerTypes<sizeof(T)>::Unsigned;
template <class T> using Wrapping = decltype(Unsigned<T>() + 0u + T());  // a type whose overflow is defined
template <class T> constexpr bool is_signed = T(-1) < T(0);
template <class T> constexpr bool is_float = is_signed<T> && T(0.5) != T(0);
template <class T> constexpr int bit_width = 8 * sizeof(T);

template <class To, class From> INLINE To bitcast(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

template <class T> INLINE T where(bool condition, T if_true, T if_false) { return condition ? if_true : if_false; }

// IEEE 754-2019 maximum and minimum: NaN propagates, and -0 is less than +0. A comparison treats the zeros as equal and
// selects b, so the sign of a is then merged in, which takes one GPU instruction and changes no other result.
template <class T> constexpr Unsigned<T> sign_mask = Unsigned<T>(1) << (bit_width<T> - 1);
template <class T> INLINE T maximum(T a, T b) {
  const T larger = a > b || a != a ? a : b;
  if constexpr (!is_float<T>) return larger;
  else return bitcast<T>(bitcast<Unsigned<T>>(larger) & (bitcast<Unsigned<T>>(a) | ~sign_mask<T>));
}
template <class T> INLINE T minimum(T a, T b) {
  const T smaller = a < b || a != a ? a : b;
  if constexpr (!is_float<T>) return smaller;
  else return bitcast<T>(bitcast<Unsigned<T>>(smaller) | (bitcast<Unsigned<T>>(a) & sign_mask<T>));
}
#if __CUDA_ARCH__ >= 800
INLINE float maximum(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE float minimum(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#endif

// A GPU's fast float division has an error of up to 2 ulp. One Newton step restores the correctly rounded result, so
// that 6 / 3 is exactly 2. If that step gives NaN or 0, the estimate was already correct.
template <class T> INLINE T divide_floats(T a, T b) { return a / b; }
INLINE float refine_quotient(float estimate, float a, float b) {
  const float refined = fmaf(fmaf(-estimate, b, a), 1 / b, estimate);
  return fabsf(refined) > 0 ? refined : estimate;
}
#ifdef __CUDACC__
INLINE float divide_floats(float a, float b) {
  const float scale = fabsf(b) > 0x1p126f ? 0.25f : 1;  // so that 1 / b is not flushed to 0
  a *= scale;
  b *= scale;
  return refine_quotient(a * (1 / b), a, b);
}
#endif

// The same for the fast square root. Unlike CUDA's correctly rounded one, it has no branch, so that several overlap.
template <class T> INLINE T square_root(T x) { return sqrt(x); }
INLINE float refine_root(float estimate, float x) {
  const float refined = fmaf(fmaf(-estimate, estimate, x), 0.5f * rsqrt(x), estimate);
  return refined > 0 ? refined : estimate;
}
#ifdef __CUDACC__
INLINE float square_root(float x) {
  float estimate;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  return refine_root(estimate, x);
}
#endif

template <class T> INLINE T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x; }
template <class T> INLINE T logistic(T x) { return 1 / (1 + exp(-x)); }
template <class T> INLINE T logaddexp(T a, T b) {
  return a - b != a - b ? a + b : maximum(a, b) + log1p(exp(-fabs(a - b)));
}

// Integer overflow wraps. Division by 0 gives a result with all bits set, and the dividend as the remainder.
template <class T> INLINE T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> INLINE T subtract(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <class T> INLINE T multiply(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <class T> INLINE T negate(T x) { return subtract(T(0), x); }
template <class T> INLINE T integer_abs(T x) { return x < 0 ? negate(x) : x; }
template <class T> INLINE T divide_integers(T a, T b) {
  return b == 0 ? T(-1) : is_signed<T> && b == T(-1) ? negate(a) : T(a / b);
}
template <class T> INLINE T integer_remainder(T a, T b) {
  return b == 0 ? a : is_signed<T> && b == T(-1) ? T(0) : T(a % b);
}

template <class T> INLINE T one_minus_square(T x) { return multiply(add(T(1), x), subtract(T(1), x)); }
template <int n, class T> INLINE T power(T x) {
  if constexpr (n < 0) return divide_floats(T(1), power<-n>(x));
  else if constexpr (n < 2) return n ? x : T(1);
  else if constexpr (n % 2) return multiply(x, power<n - 1>(x));
  else return power<n / 2>(multiply(x, x));
}

// A shift by the width or more, or by a negative amount, shifts every bit out.
template <class T> INLINE T shift_left(T x, T n) {
  return Unsigned<T>(n) < bit_width<T> ? T(Wrapping<T>(x) << n) : T(0);
}
template <class T> INLINE T shift_right(T x, T n) {
  return Unsigned<T>(n) < bit_width<T> ? T(Unsigned<T>(x) >> n) : T(0);
}
template <class T> INLINE T shift_right_signed(T x, T n) {
  return T(Signed<T>(x) >> (Unsigned<T>(n) < bit_width<T> ? int(n) : bit_width<T> - 1));
}
template <class T> INLINE T count_ones(T x) { return T(__popcll(Unsigned<T>(x))); }
template <class T> INLINE T count_leading_zeros(T x) { return T(__clzll(Unsigned<T>(x)) - (64 - bit_width<T>)); }

// Converts a float to an integer type, truncating towards 0 and saturating at the type's limits. NaN gives 0.
template <class To, class From> INLINE To saturate(From x) {
  const To highest = To(Unsigned<To>(-1) >> int(is_signed<To>));
  const To lowest = To(~highest);
  return x != x ? To(0) : x >= From(highest) ? highest : x <= From(lowest) ? lowest : To(x);
}
#ifdef __CUDACC__
template <> __device__ __forceinline__ i32 saturate<i32, float>(float x) { return __float2int_rz(x); }
#endif

// Tests whether an index of any integer type is in 0..last, or clips it to that range.
template <class T> INLINE bool in_range(T index, int last) { return Wrapping<decltype(+index)>(+index) <= u32(last); }
template <class T> INLINE int clip(T index, int last) {
  typedef decltype(+index) Wide;
  return int(minimum(maximum(Wide(index), Wide(0)), Wide(last)));
}

// The ordering of `lax.sort`: NaNs come last and compare equal, and -0 equals +0.
template <class T> INLINE bool sorts_before(T a, T b) { return a < b || (b != b && a == a); }

// Maps a float to an integer in IEEE 754 total order: -NaN < -inf < -0 < 0 < inf < NaN.
template <class T> INLINE Signed<T> total_order(T x) {
  const Signed<T> bits = bitcast<Signed<T>>(x);
  return bits < 0 ? bits ^ Signed<T>(Unsigned<T>(-1) >> 1) : bits;
}

// The generator of `jax.random`, Threefry-2x32 with 20 rounds, on the counter (0, count).
INLINE u64 swap_words(u64 words) { return words >> 32 | words << 32; }
template <class T> INLINE T random_bits(u64 words) {
  return T(sizeof(T) == 8 ? swap_words(words) : words ^ words >> 32);
}
INLINE u64 threefry(u64 key, u32 count) {
  const u32 keys[] = {u32(key), u32(key >> 32), u32(key ^ key >> 32) ^ 0x1BD11BDA};
  const int rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  u32 a = keys[0];
  u32 b = count + keys[1];
  UNROLLED(i, 20) {
    a += b;
    b = (b << rotations[i % 8] | b >> (32 - rotations[i % 8])) ^ a;
    if (i % 4 == 3) {  // key injection
      a += keys[(i / 4 + 1) % 3];
      b += keys[(i / 4 + 2) % 3] + i / 4 + 1;
    }
  }
  return u64(b) << 32 | a;
}
