// Vector arithmetic, and the matrix product that the kernels share.

#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>

using Size = intptr_t;

constexpr int kWidth = PANEL;  // columns of a panel, which is two vectors wide
constexpr int kLanes = kWidth / 2;
// It may lie at any float's address. With `using`, clang would drop that, and crash on such an address.
typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));

// These two are not one function that returns a reference, since clang takes every reference to be aligned.
inline void put(float* place, Vector value) { *reinterpret_cast<Vector*>(place) = value; }
inline Vector at(const float* place) { return *reinterpret_cast<const Vector*>(place); }

// exp(x) - 1, which keeps its precision near 0. NaN stays NaN.
inline Vector exp_less_one(Vector x) {
  x = x < -87.f ? Vector{} - 87.f : x;
  x = x > 87.f ? Vector{} + 87.f : x;
  constexpr float kRounder = 12582912.f;  // adding it leaves the nearest whole number in the lowest bits
  const Vector shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // less n times log 2, in two parts
  const Vector tail = (r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120;
  const Vector series = ((tail * r + 1.f / 24) * r + 1.f / 6) * r + 1.f / 2;
  const Vector power = Vector((Integers(shifted) - Integers(Vector{} + kRounder) + 127) << 23);
  return power * (series * r * r + r) + (power - 1.f);
}

inline Vector sigmoid(Vector x) { return 1.f / (exp_less_one(-x) + 2.f); }

inline Vector tanh(Vector x) {
  const Vector grown = exp_less_one(x + x);
  return grown / (grown + 2.f);
}

// The left side of a product. Each row is some runs of numbers.
struct Left {
  const float* data;
  Size row, step, length;  // the strides between rows and within a run, and a run's length
  Size runs = 1, run = 0;  // their count, and the stride between them
};

// Rows of one panel of a product. The sums stay in registers throughout. `start` is added, unless it is null.
template <int Rows>
void tile(const Left& a, const float* left, const float* panel, const float* start, float* result, Size stride) {
  Vector sums[Rows][2] = {};
  const Size row = a.row, step = a.step;
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
    __builtin_prefetch(result + i * stride, 1);
    if (start) __builtin_prefetch(start + i * stride);
  }
  for (Size run = 0; run < a.runs; ++run) {
    const float* numbers = left + run * a.run;
#pragma GCC unroll 2
    for (const float* end = panel + a.length * kWidth; panel != end; panel += kWidth, numbers += step) {
      const Vector low = at(panel), high = at(panel + kLanes);
#pragma GCC unroll 6
      for (int i = 0; i < Rows; ++i) sums[i][0] += numbers[i * row] * low, sums[i][1] += numbers[i * row] * high;
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const Size place = i * stride + half * kLanes;
      put(result + place, start ? at(start + place) + sums[i][half] : sums[i][half]);
    }
}

inline void times_panel(const Left& a, Size rows, const float* panel, const float* start, float* result, Size stride) {
  static constexpr decltype(&tile<1>) tiles[] = {tile<1>, tile<2>, tile<3>, tile<4>, tile<5>, tile<6>};
  for (int i = 0, left = (rows + 5) / 6; left; --left) {
    const int height = (int(rows) - i + left - 1) / left;  // even shares, since a low tile waits on its own sums
    tiles[height - 1](a, a.data + i * a.row, panel, start ? start + i * stride : nullptr, result + i * stride, stride);
    i += height;
  }
}

using Space = std::unique_ptr<float[], decltype(&std::free)>;

// Null if memory has run out. `count` is a multiple of `kWidth`.
inline Space space_for(Size count) { return {static_cast<float*>(std::aligned_alloc(64, 4 * count)), std::free}; }
