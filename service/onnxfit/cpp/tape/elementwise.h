// Kernels that compute each element of the result from the same element of each input, or from a scalar.

#pragma once

#include "functions.h"

// One input, read a vector at a time. A scalar is read again and again from a vector of its copies.
template <class T>
struct Stream {
  const T* place;
  Word step = kLanes<T>;
  Vector<T> copies;

  INLINE Stream(const Operand& operand, const Frame& frame) : place(operand.at<T>(frame)) {
    if (operand.step != Operand::kScalar) return;
    copies = splat(*place);
    place = reinterpret_cast<const T*>(&copies);
    step = 0;
  }

  INLINE Vector<T> next() {
    const Vector<T> vector = load(place);
    place += step;
    return vector;
  }

  INLINE Vector<T> last(Word count) const { return step ? load_first(place, count) : copies; }
};

// Sizes: the number of elements. `compute` takes three vectors, of which it uses the first `Inputs`.
template <class T, int Inputs, class Compute>
INLINE Failure each_vector(const Operand* operands, const Frame& frame, Compute compute) {
  T* result = operands[0].at<T>(frame);
  Stream<T> a(operands[1], frame), b(operands[Inputs > 1 ? 2 : 1], frame), c(operands[Inputs], frame);
  Word left = frame.count(*sizes_after(operands, 1 + Inputs));
  for (; left >= kLanes<T>; left -= kLanes<T>, result += kLanes<T>) store(result, compute(a.next(), b.next(), c.next()));
  if (left) store_first(result, left, compute(a.last(left), b.last(left), c.last(left)));
  return nullptr;
}

#define ELEMENTWISE(name, type, inputs, expression)                                     \
  KERNEL(name) {                                                                        \
    using T = type;                                                                     \
    using V = Vector<T>;                                                                \
    return each_vector<T, inputs>(operands, frame, [](V a, V b, V c) -> V { return expression; }); \
  }
#define ON_FLOATS(name, inputs, expression)              \
  ELEMENTWISE(name##_float32, float, inputs, expression) \
  ELEMENTWISE(name##_float64, double, inputs, expression)
#define ON_NUMBERS(name, inputs, expression) \
  ON_FLOATS(name, inputs, expression)        \
  ELEMENTWISE(name##_int64, Index, inputs, expression)
// A comparison gives 1 or 0 in the type of its inputs.
#define COMPARISON(name, condition) ON_NUMBERS(name, 2, condition ? splat<T>(1) : V{})

ON_NUMBERS(add, 2, a + b)
ON_NUMBERS(subtract, 2, a - b)
ON_NUMBERS(multiply, 2, a * b)
ON_NUMBERS(maximum, 2, Largest::of(a, b))
ON_NUMBERS(minimum, 2, Smallest::of(a, b))
ON_NUMBERS(where, 3, a != 0 ? b : c)
COMPARISON(less, a < b)
COMPARISON(at_most, a <= b)
COMPARISON(equal, a == b)
COMPARISON(unequal, a != b)
ON_FLOATS(divide, 2, a / b)
ON_FLOATS(sqrt, 1, sqrt_of<T>(a))

// Doubles are rare, and go to libm one by one.
inline Failure each_double(const Operand* operands, const Frame& frame, double (*function)(double)) {
  double* result = operands[0].at<double>(frame);
  const double* input = operands[1].at<double>(frame);
  const Word step = operands[1].step != Operand::kScalar, count = frame.count(*sizes_after(operands, 2));
  for (Word i = 0; i < count; ++i) result[i] = function(input[i * step]);
  return nullptr;
}

#define FUNCTION(name)                                \
  ELEMENTWISE(name##_float32, float, 1, name##_of(a)) \
  KERNEL(name##_float64) { return each_double(operands, frame, [](double x) { return __builtin_##name(x); }); }

FUNCTION(exp)
FUNCTION(expm1)
FUNCTION(log)
FUNCTION(log1p)
FUNCTION(tanh)
FUNCTION(erf)
