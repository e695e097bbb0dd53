// Kernels that compute each element of the result from the same element of each input, or from a scalar.

#pragma once

#include "functions.h"

// Computes whole vectors. An input's step is 0 if it is one vector that stands for all.
template <class T>
using Loop = void (*)(T* result, const T* const* inputs, const Word* steps, Word vectors);

// All that the kernels of one type share is here, which halves the time that they take to compile.
// Sizes: the number of elements.
template <class T, int Inputs>
__attribute__((noinline)) Failure each_vector(const Operand* operands, const Frame& frame, Loop<T> loop) {
  const Word count = frame.count(*sizes_after(operands, 1 + Inputs));
  const Word vectors = count / kLanes<T>, rest = count % kLanes<T>;
  T* result = operands[0].at<T>(frame);
  const T* inputs[Inputs];
  Word steps[Inputs];
  Vector<T> spare[Inputs + 1];  // for a scalar's copies, and for the elements after the last whole vector
  for (int i = 0; i < Inputs; ++i) {
    inputs[i] = operands[1 + i].at<T>(frame);
    steps[i] = kLanes<T>;
    if (operands[1 + i].step != Operand::kScalar) continue;
    spare[i] = splat(*inputs[i]);
    inputs[i] = reinterpret_cast<T*>(spare + i);
    steps[i] = 0;
  }
  if (vectors) loop(result, inputs, steps, vectors);
  if (!rest) return nullptr;

  for (int i = 0; i < Inputs; ++i) {
    if (steps[i]) spare[i] = load_first(inputs[i] + vectors * kLanes<T>, rest);
    inputs[i] = reinterpret_cast<T*>(spare + i);
  }
  loop(reinterpret_cast<T*>(spare + Inputs), inputs, steps, 1);
  store_first(result + vectors * kLanes<T>, rest, spare[Inputs]);
  return nullptr;
}

// The expression may use as many of `a`, `b` and `c` as there are inputs.
#define ELEMENTWISE(name, type, count, expression)                                                      \
  static void name##_loop(type* result, const type* const* inputs, const Word* steps, Word vectors) {   \
    using T = type;                                                                                     \
    constexpr int kB = count > 1, kC = count - 1;                                                       \
    const T *at_a = inputs[0], *at_b = inputs[kB], *at_c = inputs[kC];                                  \
    const Word step_a = steps[0], step_b = steps[kB], step_c = steps[kC];                               \
    for (; vectors; --vectors, result += kLanes<T>, at_a += step_a, at_b += step_b, at_c += step_c) {   \
      [[maybe_unused]] const Vector<T> a = load(at_a), b = load(at_b), c = load(at_c);                  \
      store(result, expression);                                                                        \
    }                                                                                                   \
  }                                                                                                     \
  KERNEL(name) { return each_vector<type, count>(operands, frame, name##_loop); }
#define ON_FLOATS(name, inputs, expression)              \
  ELEMENTWISE(name##_float32, float, inputs, expression) \
  ELEMENTWISE(name##_float64, double, inputs, expression)
#define ON_NUMBERS(name, inputs, expression) \
  ON_FLOATS(name, inputs, expression)        \
  ELEMENTWISE(name##_int64, Index, inputs, expression)
// A comparison gives 1 or 0 in the type of its inputs.
#define COMPARISON(name, condition) ON_NUMBERS(name, 2, condition ? splat<T>(1) : Vector<T>{})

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
