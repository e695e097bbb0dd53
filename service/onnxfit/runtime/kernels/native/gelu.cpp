// GELU and its gradient, for kernels/gelu.py. `count` is a multiple of `kLanes`.

#include "vectors.h"

namespace {

struct Normal {
  Vector below, density;  // of the standard normal distribution
};

// By formula 7.1.26 of Abramowitz and Stegun, which is within 1e-7. One exponential serves both results.
inline Normal normal_at(Vector x) {
  const Vector bell = exp_of_negative(x * x * -0.5f);
  const Vector t = 1.f / ((x < 0.f ? -x : x) * (0.3275911f * 0.70710678f) + 1.f);
  const Vector series = (((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
  const Vector tail = series * t * 0.5f * bell;
  return {x < 0.f ? tail : 1.f - tail, bell * 0.39894228f};
}

}  // namespace

extern "C" bool gelu(Size threads, Size count, const float* x, float* result) {
#pragma omp parallel for num_threads(threads)
  for (Size i = 0; i < count; i += kLanes) put(result + i, at(x + i) * normal_at(at(x + i)).below);
  return true;
}

extern "C" bool gelu_backward(Size threads, Size count, const float* x, const float* of_result, float* of_x) {
#pragma omp parallel for num_threads(threads)
  for (Size i = 0; i < count; i += kLanes) {
    const Normal normal = normal_at(at(x + i));
    put(of_x + i, at(of_result + i) * (normal.below + at(x + i) * normal.density));
  }
  return true;
}
