// The types and operations that a printed formula uses. None branches, so loops vectorize.
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { CACHE_LINE = 64 };

typedef float f32;
typedef double f64;
typedef uint16_t bf16, f16;  // Only stored and converted.
typedef int32_t flag, i32;
typedef uint32_t u32;
typedef int64_t i64;
typedef uint64_t u64;

// One of the arrays that a step reads or writes for each leaf, apart from its gradient.
typedef struct {
  int size;  // Of an element, in bytes.
  bool per_row, read, written;
} Array;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }

// For a table's rows. The second cache can wait for more of them at once than the first.
INLINE void prefetch_far(const void *address) { __builtin_prefetch(address, 0, 2); }

#define DEFINE_BITCAST(from, to) \
  INLINE to bitcast_##from##_##to(from x) { to y; memcpy(&y, &x, sizeof y); return y; }
DEFINE_BITCAST(f32, u32)
DEFINE_BITCAST(u32, f32)
DEFINE_BITCAST(f64, u64)
DEFINE_BITCAST(u64, f64)

// With `?:` GCC threads jumps through the formula, and then does not vectorize it.
#define DEFINE_INTEGER_PICK(type) \
  INLINE type pick_##type(flag when, type yes, type no) { return no ^ ((yes ^ no) & -(type)when); }
DEFINE_INTEGER_PICK(flag)
DEFINE_INTEGER_PICK(i32)
DEFINE_INTEGER_PICK(u32)
DEFINE_INTEGER_PICK(i64)
DEFINE_INTEGER_PICK(u64)

// Unlike C's `fmax` and `fmin`, these keep NaN.
#define DEFINE_FLOAT_PICKS(type, bits)                                                        \
  INLINE type pick_##type(flag when, type yes, type no) {                                     \
    bits picked = pick_##bits(when, bitcast_##type##_##bits(yes), bitcast_##type##_##bits(no)); \
    return bitcast_##bits##_##type(picked);                                                   \
  }                                                                                           \
  INLINE type max_##type(type a, type b) { return pick_##type((a > b) | (a != a), a, b); }    \
  INLINE type min_##type(type a, type b) { return pick_##type((a < b) | (a != a), a, b); }
DEFINE_FLOAT_PICKS(f32, u32)
DEFINE_FLOAT_PICKS(f64, u64)

#define abs_f32 fabsf
#define abs_f64 fabs
#define sqrt_f32 sqrtf
#define sqrt_f64 sqrt
#define log_f32 logf
#define log_f64 log
#define pow_f32 powf
#define pow_f64 pow
#define exp_f64 exp

INLINE f32 power_of_two(i32 exponent) { return bitcast_u32_f32((u32)(exponent + 127) << 23); }

// A call to `expf` would make a loop scalar. This is 2^n * e^r, with |r| <= ln(2) / 2.
INLINE f32 exp_f32(f32 x) {
  const f32 rounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  const f32 ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f, per_ln2 = 0x1.715476p0f;
  f32 bounded = pick_f32(x > -110, pick_f32(x < 90, x, 90), -110);
  f32 shifted = bounded * per_ln2 + rounder;
  i32 n = (i32)(bitcast_f32_u32(shifted) - bitcast_f32_u32(rounder));
  f32 r = (bounded - (f32)n * ln2_high) - (f32)n * ln2_low;
  f32 high_terms = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  f32 series = 1 + (r + r * r * (1.f / 2 + r * (1.f / 6 + r * high_terms)));
  // In two factors, since 2^n alone may be out of range.
  return pick_f32(x != x, x, series * power_of_two(n / 2) * power_of_two(n - n / 2));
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

// XLA flushes float32's subnormals to zero, so float16's never pass through one.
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
