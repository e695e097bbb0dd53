// Elementary functions on vectors of floats, to a few units in the last place, but for erf near 0.
// Infinities and NaN behave as in libm.

#pragma once

#include "vectors.h"

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;  // log 2 in two parts, of which the first is exact

INLINE Floats clamped(Floats x, float low, float high) {
  x = x < low ? splat(low) : x;
  return x > high ? splat(high) : x;
}

INLINE Floats power_of_two(Ints n) { return Floats((n + 127) << 23); }

// exp(x) is (1 + rest) times 2 to the power of n.
struct SplitExp {
  Floats rest;
  Ints n;

  INLINE explicit SplitExp(Floats x) {
    constexpr float kRounder = 12582912.f;  // adding it leaves the nearest whole number in the lowest bits
    const Floats shifted = x * 1.44269504f + kRounder, whole = shifted - kRounder;
    const Floats r = x - whole * kLog2High - whole * kLog2Low;
    const Floats tail = (r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120;
    rest = (((tail * r + 1.f / 24) * r + 1.f / 6) * r + 1.f / 2) * r * r + r;
    n = Ints(shifted) - Ints(splat(kRounder));
  }
};

inline Floats exp_of(Floats x) {
  const SplitExp split(clamped(x, -104, 89));
  const Ints half = split.n >> 1;  // either end of the range needs a power that no float holds
  return (split.rest + 1.f) * power_of_two(half) * power_of_two(split.n - half);
}

inline Floats expm1_of(Floats x) {
  const SplitExp split(clamped(x, -87, 89));
  const Floats half = power_of_two(split.n - 1);
  return (half * split.rest + (half - 0.5f)) * 2.f;
}

inline Floats tanh_of(Floats x) {
  const Floats grown = expm1_of(clamped(x + x, -40, 40));
  return grown / (grown + 2.f);
}

inline Floats log_of(Floats x) {
  // x is m times 2 to the power of n, with m between the roots of 1/2 and 2. Then log m is 2 atanh(s).
  const Ints n = (Ints(x) - Ints(splat(0.70710678f))) >> 23;
  const Floats m = Floats(Ints(x) - (n << 23)), whole = __builtin_convertvector(n, Floats);
  const Floats s = (m - 1.f) / (m + 1.f), square = s * s;
  const Floats series = (((square * (2.f / 9) + 2.f / 7) * square + 2.f / 5) * square + 2.f / 3) * square;
  Floats result = whole * kLog2High + (s + s + (s * series + whole * kLog2Low));
  result = x < kInfinity ? result : x;
  result = x < 0.f ? splat(__builtin_nanf("")) : result;
  return x == 0.f ? splat(-kInfinity) : result;
}

inline Floats log1p_of(Floats x) {
  const Floats sum = x + 1.f;
  const Floats corrected = log_of(sum) * (x / (sum - 1.f));  // for what the sum has rounded away
  return ((sum == 1.f) | (x == kInfinity)) ? x : corrected;
}

// Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
inline Floats erf_of(Floats x) {
  const Floats t = 1.f / ((x < 0.f ? -x : x) * 0.3275911f + 1.f);
  const Floats series = ((((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f);
  const Floats size = 1.f - series * t * exp_of(-x * x);
  return x < 0.f ? -size : size;
}

// The compiler turns this loop into one instruction.
template <class T>
INLINE Vector<T> sqrt_of(Vector<T> x) {
  Vector<T> roots;
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if constexpr (sizeof(T) == 4) roots[lane] = __builtin_sqrtf(x[lane]);
    else roots[lane] = __builtin_sqrt(x[lane]);
  }
  return roots;
}
