// Vector arithmetic, and the matrix product that the kernels share.

#pragma once

// Only C's headers: most of those of C++ take the compiler longer than the kernels do.
#include <stddef.h>
#include <stdint.h>

using Size = intptr_t;

inline Size least(Size a, Size b) { return a < b ? a : b; }
inline Size pieces(Size count, Size piece) { return (count + piece - 1) / piece; }

constexpr int kWidth = PANEL;  // columns of a panel, which is two vectors wide
constexpr int kLanes = kWidth / 2;
// It may lie at any float's address. With `using`, clang would drop that, and crash on such an address.
typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));

// These two are not one function that returns a reference, since clang takes every reference to be aligned.
inline void put(float* place, Vector value) { *reinterpret_cast<Vector*>(place) = value; }
inline Vector at(const float* place) { return *reinterpret_cast<const Vector*>(place); }

template <int Start, int... Lane>
inline Vector interleaved(Vector a, Vector b) {
  if constexpr (sizeof...(Lane) < kLanes) {
    constexpr int kNext = Start + sizeof...(Lane) / 2;
    return interleaved<Start, Lane..., kNext, kNext + kLanes>(a, b);
  } else {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Lane...);
#else
    return __builtin_shuffle(a, b, Integers{Lane...});
#endif
  }
}

// Transposes a square of `kLanes` rows. Those from row `rows` on are not read, and count as zeros.
inline void transpose_square(const float* from, Size from_row, Size rows, float* to, Size to_row) {
  Vector square[kLanes], mixed[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) square[i] = i < rows ? at(from + i * from_row) : Vector{};
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleaved<0>(square[i], square[i + kLanes / 2]);
      mixed[2 * i + 1] = interleaved<kLanes / 2>(square[i], square[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) put(to + i * to_row, square[i]);
}

// exp(x) as `power * (1 + rest)`, for x from -87 to 87. NaN stays NaN.
struct Exponential {
  Vector power, rest;
};

inline Exponential exponential(Vector x) {
  constexpr float kRounder = 12582912.f;  // adding it leaves the nearest whole number in the lowest bits
  const Vector shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // less n times log 2, in two parts
  const Vector tail = (r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120;
  const Vector series = ((tail * r + 1.f / 24) * r + 1.f / 6) * r + 1.f / 2;
  const Vector power = Vector((Integers(shifted) - Integers(Vector{} + kRounder) + 127) << 23);
  return {power, series * r * r + r};
}

// exp(x) - 1, which keeps its precision near 0.
inline Vector exp_less_one(Vector x) {
  x = x < -87.f ? Vector{} - 87.f : x;
  x = x > 87.f ? Vector{} + 87.f : x;
  const Exponential e = exponential(x);
  return e.power * e.rest + (e.power - 1.f);
}

// exp(x) for x up to 0. Far below 1 it gives 0, so that products of it are not denormal numbers, which are slow.
inline Vector exp_of_negative(Vector x) {
  const Exponential e = exponential(x < -40.f ? Vector{} : x);
  return x < -40.f ? Vector{} : e.power * e.rest + e.power;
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

// Aligned memory for some floats, until the end of the scope. It is false if memory has run out.
class Space {
 public:
  explicit Space(Size count) : memory_(__builtin_malloc(4 * count + 64)) {}
  Space(const Space&) = delete;
  ~Space() { __builtin_free(memory_); }
  explicit operator bool() const { return memory_; }
  float* get() const { return reinterpret_cast<float*>((reinterpret_cast<Size>(memory_) + 63) & -64); }

 private:
  void* memory_;
};
