// The types and operations that a printed formula uses. None branches, so loops vectorize.
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define EACH_COLUMN(i, count) _Pragma("omp simd") for (int i = 0; i < count; i++)
#define EACH_ARRAY(k) _Pragma("GCC unroll 16") for (int k = 0; k < ARRAYS; k++)

_Static_assert(sizeof 0.1 == sizeof(double), "a flag in CC rounds constants to float32");

enum { CACHE_LINE = 64 };

typedef float f32;
typedef double f64;
typedef uint16_t bf16, f16;  // These are only stored and converted, never computed with.
typedef int32_t flag, i32;
typedef uint32_t u32;
typedef int64_t i64;
typedef uint64_t u64;

// One of the arrays that a step reads or writes for each leaf, apart from its gradient.
typedef struct {
  int size;  // The bytes of one element.
  bool per_row, read, written;
} Array;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }
INLINE int bit_length(uint64_t positive) { return 64 - __builtin_clzll(positive); }

// On AMD's processors, a line that another group of cores has read is slow to write, so it is
// prefetched with the right to write it. Intel's can have more loads in flight to the L2 cache than
// to the L1.
INLINE void prefetch_line(const void *address, bool will_write) {
#ifdef __SSE4A__  // Only AMD has it.
  if (will_write) __builtin_prefetch(address, 1);
  else __builtin_prefetch(address, 0);
#else
  __builtin_prefetch(address, 0, 2);
#endif
  __asm__ volatile("");  // Without this, GCC drops calls to a function that only prefetches.
}

#define DEFINE_BITCAST(from, to) \
  INLINE to bitcast_##from##_##to(from x) { to y; memcpy(&y, &x, sizeof y); return y; }
DEFINE_BITCAST(f32, u32)
DEFINE_BITCAST(u32, f32)
DEFINE_BITCAST(f64, u64)
DEFINE_BITCAST(u64, f64)

// Selects with bit masks. GCC would turn `?:` into branches, and then not vectorize the loop.
#define DEFINE_INTEGER_PICK(type) \
  INLINE type pick_##type(flag when, type yes, type no) { return no ^ ((yes ^ no) & -(type)when); }
DEFINE_INTEGER_PICK(flag)
DEFINE_INTEGER_PICK(i32)
DEFINE_INTEGER_PICK(u32)
DEFINE_INTEGER_PICK(i64)
DEFINE_INTEGER_PICK(u64)

#define DEFINE_INTEGER_EXTREMES(type)                                         \
  INLINE type max_##type(type a, type b) { return pick_##type(a > b, a, b); } \
  INLINE type min_##type(type a, type b) { return pick_##type(a < b, a, b); }
DEFINE_INTEGER_EXTREMES(i32)
DEFINE_INTEGER_EXTREMES(u32)
DEFINE_INTEGER_EXTREMES(i64)
DEFINE_INTEGER_EXTREMES(u64)

INLINE i32 abs_i32(i32 x) { return pick_i32(x < 0, (i32)-(u32)x, x); }
INLINE i64 abs_i64(i64 x) { return pick_i64(x < 0, (i64)-(u64)x, x); }

// Unlike C's `fmax` and `fmin`, these keep NaN. As in XLA, -0 is less than 0: equal numbers differ
// at most in their sign bit.
#define DEFINE_FLOAT_PICKS(type, bits)                                                        \
  INLINE type pick_##type(flag when, type yes, type no) {                                     \
    bits picked = pick_##bits(when, bitcast_##type##_##bits(yes), bitcast_##type##_##bits(no)); \
    return bitcast_##bits##_##type(picked);                                                   \
  }                                                                                           \
  INLINE type max_##type(type a, type b) {                                                    \
    bits of_a = bitcast_##type##_##bits(a), of_b = bitcast_##type##_##bits(b);                \
    bits picked = pick_##bits((a >= b) | (a != a), of_a, of_b);                               \
    return bitcast_##bits##_##type(picked & (of_b | -(bits)(a != b)));                        \
  }                                                                                           \
  INLINE type min_##type(type a, type b) {                                                    \
    bits of_a = bitcast_##type##_##bits(a), of_b = bitcast_##type##_##bits(b);                \
    bits picked = pick_##bits((a <= b) | (a != a), of_a, of_b);                               \
    return bitcast_##bits##_##type(picked | (of_b & -(bits)(a == b)));                        \
  }
DEFINE_FLOAT_PICKS(f32, u32)
DEFINE_FLOAT_PICKS(f64, u64)

#define abs_f32 fabsf
#define abs_f64 fabs
#define sqrt_f32 sqrtf
#define sqrt_f64 sqrt
#define pow_f32 powf
#define pow_f64 pow
#define exp_f64 exp
#define tanh_f64 tanh

// Calls the C library's function of that name for the type of `x`, such as `logf` or `log`.
#define FOR_FLOAT(name, x) _Generic(x, f32: name##f, f64: name)(x)

INLINE f32 power_of_two(i32 exponent) { return bitcast_u32_f32((u32)(exponent + 127) << 23); }

// e^x is 2^n * (1 + excess), for the n that is nearest to x / ln(2).
typedef struct {
  i32 n;
  f32 excess;
} Power;

INLINE Power power_of_e(f32 x) {
  const f32 rounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  const f32 ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f, per_ln2 = 0x1.715476p0f;
  f32 shifted = x * per_ln2 + rounder;
  i32 n = (i32)(bitcast_f32_u32(shifted) - bitcast_f32_u32(rounder));
  f32 r = (x - (f32)n * ln2_high) - (f32)n * ln2_low;
  f32 high_terms = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  return (Power){n, r + r * r * (1.f / 2 + r * (1.f / 6 + r * high_terms))};
}

// This replaces `expf`, a call to which would keep the loop from being vectorized.
INLINE f32 exp_f32(f32 x) {
  const Power power = power_of_e(pick_f32(x > -110, pick_f32(x < 90, x, 90), -110));
  const i32 half = power.n / 2;
  // 2^n is applied in two factors, since alone it may be out of range.
  return pick_f32(x != x, x, (1 + power.excess) * power_of_two(half) * power_of_two(power.n - half));
}

// Uses e^(2|x|) - 1, which is found without cancellation. Beyond 10 the result rounds to 1.
INLINE f32 tanh_f32(f32 x) {
  const f32 size = fabsf(x);
  const Power power = power_of_e(2 * pick_f32(size < 10, size, 10));
  const f32 scale = power_of_two(power.n), grown = scale * power.excess + (scale - 1);
  return pick_f32(x != x, x, copysignf(grown / (grown + 2), x));
}

// Drops the `count` low bits, rounding to the nearest and ties to even.
INLINE u32 round_off(u32 bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

INLINE f32 widen_bf16(bf16 x) { return bitcast_u32_f32((u32)x << 16); }

INLINE bf16 narrow_bf16(f32 x) {
  const u32 quiet_nan = 0x7fc0;
  return (bf16)pick_u32(x != x, quiet_nan, round_off(bitcast_f32_u32(x), 16));
}

// XLA flushes subnormal float32 to zero, so these conversions must not make one on the way.
enum { F16_INFINITY = 0x7c00, F16_NAN = 0x7e00, F16_LEAST_NORMAL = 0x400, F16_SIGN = 0x8000 };
enum { F16_REBIAS = (127 - 15) << 23 };

INLINE f32 widen_f16(f16 x) {
  u32 size = x & ~F16_SIGN, sign = x & F16_SIGN;
  u32 normal = (size << 13) + F16_REBIAS;
  u32 subnormal = bitcast_f32_u32((f32)(i32)size * 0x1p-24f);
  u32 finite = pick_u32(size < F16_LEAST_NORMAL, subnormal, normal);
  return bitcast_u32_f32(sign << 16 | pick_u32(size < F16_INFINITY, finite, normal + F16_REBIAS));
}

INLINE f16 narrow_f16(f32 x) {
  f32 size = fabsf(x);
  u32 sign = bitcast_f32_u32(x) >> 16 & F16_SIGN;
  u32 normal = round_off(bitcast_f32_u32(size) - F16_REBIAS, 13);
  // Above 0.5, float32 is spaced like float16's subnormals, so the addition rounds.
  u32 subnormal = bitcast_f32_u32(size + 0.5f) - bitcast_f32_u32(0.5f);
  u32 finite = pick_u32(size < 0x1p-14f, subnormal, normal);
  u32 beyond = pick_u32(x != x, F16_NAN, F16_INFINITY);
  return (f16)(sign | pick_u32(size < 0x1p16f, finite, beyond));
}
