// Kernels that reduce the middle axis of a contiguous input. Sizes: the lengths of its three axes.

#pragma once

#include "vectors.h"

template <class T, class Combine>
INLINE T reduce_row(const T* row, Word length, T neutral) {
  Vector<T> partial = splat(neutral);
  Word i = 0;
  for (; i + kLanes<T> <= length; i += kLanes<T>) partial = Combine::of(partial, load(row + i));
  const Ints combined = Ints(Combine::of(partial, load_first(row + i, length - i)));
  return fold<T, Combine>(Vector<T>(first_lanes<T>(length - i) ? combined : Ints(partial)));
}

template <class T, class Combine>
INLINE Failure reduce(const Operand* operands, const Frame& frame, bool repeats_are_neutral) {
  T* result = operands[0].at<T>(frame);
  const T* input = operands[1].at<T>(frame);
  const Word* sizes = sizes_after(operands, 2);
  const Word outer = sizes[0], length = sizes[1], inner = sizes[2];
  for (Word o = 0; o < outer; ++o, result += inner, input += length * inner) {
    if (inner == 1) {
      *result = reduce_row<T, Combine>(input, length, repeats_are_neutral ? *input : 0);
      continue;
    }
    for (Word column = 0; column < inner; column += kLanes<T>) {
      const Word width = up_to_a_vector<T>(inner - column);
      Vector<T> partial = load_first(input + column, width);
      for (Word i = 1; i < length; ++i) partial = Combine::of(partial, load_first(input + i * inner + column, width));
      store_first(result + column, width, partial);
    }
  }
  return nullptr;
}

#define REDUCTION(name, type, Combine, repeats_are_neutral) \
  KERNEL(name) { return reduce<type, Combine>(operands, frame, repeats_are_neutral); }

REDUCTION(sum_float32, float, Sum, false)
REDUCTION(sum_float64, double, Sum, false)
REDUCTION(sum_int64, Index, Sum, false)
REDUCTION(largest_float32, float, Largest, true)
REDUCTION(largest_float64, double, Largest, true)
