// The widest vectors of this processor, and loads and stores that touch only a part of one.

#pragma once

#include "frame.h"

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
constexpr bool kHasMasks = kVectorBytes > 16;  // without them, a partial load is slow

template <class T, int Bytes = kVectorBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));
};
template <class T>
using Vector = typename VectorOf<T>::Type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
using Floats = Vector<float>;
using Ints = Vector<int>;

template <class T>
INLINE Vector<T> splat(T number) {
  return number - Vector<T>{};  // a sum would turn -0 into 0
}

template <class T>
INLINE Vector<T> load(const T* place) {
  Vector<T> vector;
  __builtin_memcpy(&vector, place, sizeof vector);
  return vector;
}

template <class T>
INLINE void store(T* place, Vector<T> vector) {
  __builtin_memcpy(place, &vector, sizeof vector);
}

// All bits are set in the first `count` lanes, and none in the others.
template <class T>
INLINE Ints first_lanes(Word count) {
  static const int numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(numbers) < int(count * sizeof(T) / 4);
}

// Load up to a whole vector. The other lanes are 0.
template <class T>
INLINE Vector<T> load_first(const T* place, Word count) {
#if defined(__AVX512F__)
  const unsigned short mask = (1u << count * sizeof(T) / 4) - 1;
  return Vector<T>(__builtin_ia32_loadups512_mask(reinterpret_cast<const float*>(place), Floats{}, mask));
#elif defined(__AVX2__)
  return Vector<T>(__builtin_ia32_maskloadps256(reinterpret_cast<const Floats*>(place), first_lanes<T>(count)));
#else
  Vector<T> vector = {};
  __builtin_memcpy(&vector, place, count * sizeof(T));
  return vector;
#endif
}

template <class T>
INLINE void store_first(T* place, Word count, Vector<T> vector) {
#if defined(__AVX512F__)
  const unsigned short mask = (1u << count * sizeof(T) / 4) - 1;
  __builtin_ia32_storeups512_mask(reinterpret_cast<float*>(place), Floats(vector), mask);
#elif defined(__AVX2__)
  __builtin_ia32_maskstoreps256(reinterpret_cast<Floats*>(place), first_lanes<T>(count), Floats(vector));
#else
  __builtin_memcpy(place, &vector, count * sizeof(T));
#endif
}

template <class T>
INLINE Word up_to_a_vector(Word count) {
  return count < kLanes<T> ? count : kLanes<T>;
}

// Combine a vector's lanes into one number, by folding it in half again and again.
template <class T, class Combine, int Bytes = kVectorBytes>
INLINE T fold(typename VectorOf<T, Bytes>::Type vector) {
  if constexpr (Bytes == 2 * sizeof(T)) {
    return Combine::of(T(vector[0]), T(vector[1]));
  } else {
    typename VectorOf<T, Bytes / 2>::Type halves[2];
    __builtin_memcpy(halves, &vector, Bytes);
    return fold<T, Combine, Bytes / 2>(Combine::of(halves[0], halves[1]));
  }
}

// These take numbers or vectors. As in torch, NaN wins.
struct Sum {
  template <class V>
  static INLINE V of(V a, V b) { return a + b; }
};
struct Largest {
  template <class V>
  static INLINE V of(V a, V b) { return ((a > b) | (a != a)) ? a : b; }
};
struct Smallest {
  template <class V>
  static INLINE V of(V a, V b) { return ((a < b) | (a != a)) ? a : b; }
};
