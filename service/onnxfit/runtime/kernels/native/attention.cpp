// Self-attention within each row of tokens, for kernels/attention.py, which describes the arguments.
//
// One thread does all the work for one head of one row, a block of queries at a time. The backward pass computes the
// block's probabilities again, so nothing of the size of all queries times all keys is ever held.

#include <omp.h>

#include "vectors.h"

namespace {

constexpr Size kQueries = 48;  // in a block
constexpr float kLowest = -__builtin_inff();

// The vectors of all tokens and heads. A token's heads lie side by side.
struct Heads {
  float* data;
  Size token;  // the stride
};

struct Bias {
  const float* data;  // it has room for whole panels of keys
  Size row, head, query;
};

struct Attention {
  Size rows, heads, width;
  const Size *starts, *lengths;
  Heads query, key, value;
  Bias bias;
  const float* scale;
};

inline Integers lane_numbers() {
  Integers numbers;
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Combines all lanes, and leaves the result in each.
template <int Rounds = kLanes / 2, class Combine>
inline Vector across_lanes(Vector x, Combine combine) {
  x = combine(interleaved<0>(x, x), interleaved<kLanes / 2>(x, x));
  if constexpr (Rounds > 1) return across_lanes<Rounds / 2>(x, combine);
  return x;
}

inline Vector larger(Vector a, Vector b) { return a > b ? a : b; }
inline Vector sum(Vector a, Vector b) { return a + b; }

// One head of one row.
struct Head {
  const Attention& all;
  Size row, head, tokens, keys;  // `keys` is `tokens`, rounded up to whole panels

  float* of(Heads vectors, Size token = 0) const {
    return vectors.data + (all.starts[row] + token) * vectors.token + head * all.width;
  }

  // Packs all tokens' vectors as the columns of a product's right side.
  void pack_columns(Heads vectors, float* panels) const {
    for (Size j = 0; j < keys; j += kLanes)
      for (Size k = 0; k < all.width; k += kLanes) {
        float* place = panels + (j - j % kWidth) * all.width + k * kWidth + j % kWidth;
        transpose_square(of(vectors, j) + k, vectors.token, tokens - j, place, kWidth);
      }
  }

  // Packs some tokens' vectors as its rows.
  void pack_rows(Heads vectors, Size first, Size count, float* panels) const {
    for (Size i = 0; i < count; ++i)
      for (Size k = 0; k < all.width; k += kLanes)
        put(panels + (k - k % kWidth) * count + i * kWidth + k % kWidth, at(of(vectors, first + i) + k));
  }

  // The dot products of some tokens' vectors with packed columns.
  void dots(Heads vectors, Size first, Size count, const float* columns, float* result) const {
    const Left left{of(vectors, first), vectors.token, 1, all.width};
    for (Size j = 0; j < keys; j += kWidth)
      times_panel(left, count, columns + j * all.width, nullptr, result + j, keys);
  }

  // Mixes packed rows by `weights`, into some tokens' vectors or onto them.
  void mix(Left weights, const float* rows, Heads result, Size first, Size count, bool adds = false) const {
    for (Size k = 0; k < all.width; k += kWidth) {
      float* place = of(result, first) + k;
      times_panel(weights, count, rows + k * weights.length, adds ? place : nullptr, place, result.token);
    }
  }

  void probabilities(Size first, Size count, const float* key_columns, float* block) const {
    dots(all.query, first, count, key_columns, block);
    const Integers lanes = lane_numbers();
    const float scale = *all.scale;
    Vector peaks[kQueries];
    // Each pass goes over all queries, whose chains of dependent steps then overlap.
    for (Size i = 0; i < count; ++i) {
      const float* bias = all.bias.data + row * all.bias.row + head * all.bias.head + (first + i) * all.bias.query;
      float* scores = block + i * keys;
      Vector peak = Vector{} + kLowest;
      for (Size j = 0; j < keys; j += kLanes) {
        const Vector score = lanes < int(tokens - j) ? at(scores + j) * scale + at(bias + j) : Vector{} + kLowest;
        put(scores + j, score);
        peak = larger(peak, score);
      }
      peaks[i] = across_lanes(peak, larger);
    }
    Vector totals[kQueries];
    for (Size i = 0; i < count; ++i) {
      Vector total = {};
      for (float *score = block + i * keys, *end = score + keys; score != end; score += kLanes) {
        const Vector power = exp_of_negative(at(score) - peaks[i]);
        put(score, power);
        total += power;
      }
      totals[i] = total;
    }
    for (Size i = 0; i < count; ++i) {
      const Vector share = 1.f / across_lanes(totals[i], sum);
      for (Size j = i * keys; j < (i + 1) * keys; j += kLanes) put(block + j, at(block + j) * share);
    }
  }

  // Turns the gradients of a block's probabilities into those of its dot products.
  void through_softmax(Size count, const float* block, float* grads) const {
    const float scale = *all.scale;
    for (Size i = 0; i < count * keys; i += keys) {
      Vector mean = {};
      for (Size j = i; j < i + keys; j += kLanes) mean += at(block + j) * at(grads + j);
      mean = across_lanes(mean, sum);
      for (Size j = i; j < i + keys; j += kLanes) put(grads + j, at(block + j) * (at(grads + j) - mean) * scale);
    }
  }
};

// Calls `work` for each head, with room for three packed sequences, two blocks and a block's packed vectors.
template <class Work>
bool each_head(Size threads, const Attention& all, Work work) {
  Size longest = 0;
  for (Size row = 0; row < all.rows; ++row) longest = all.lengths[row] > longest ? all.lengths[row] : longest;
  const Size own = pieces(longest, kWidth) * kWidth * (3 * all.width + 2 * kQueries) + kQueries * all.width;
  const Space space(threads * own);
  if (!space) return false;
#pragma omp parallel for num_threads(threads) schedule(dynamic, pieces(all.heads, threads))
  for (Size job = 0; job < all.rows * all.heads; ++job) {
    const Size row = job / all.heads, tokens = all.lengths[row];
    const Head head{all, row, job % all.heads, tokens, pieces(tokens, kWidth) * kWidth};
    work(head, space.get() + omp_get_thread_num() * own);
  }
  return true;
}

}  // namespace

// `all` is a list of words, in the order of the fields of `Attention`.
extern "C" bool attention(Size threads, const Attention* all, float* result) {
  const Heads attended{result, all->heads * all->width};
  return each_head(threads, *all, [=](const Head& head, float* space) {
    const Size sequence = head.keys * all->width;
    float *key_columns = space, *value_rows = space + sequence, *block = space + 2 * sequence;
    head.pack_columns(all->key, key_columns);
    head.pack_rows(all->value, 0, head.tokens, value_rows);
    for (Size first = 0; first < head.tokens; first += kQueries) {
      const Size count = least(kQueries, head.tokens - first);
      head.probabilities(first, count, key_columns, block);
      head.mix({block, head.keys, 1, head.tokens}, value_rows, attended, first, count);
    }
  });
}

extern "C" bool attention_backward(Size threads, const Attention* all, float* of_result, float* of_query,
                                   float* of_key, float* of_value) {
  const Size stride = all->heads * all->width;
  const Heads given{of_result, stride};
  return each_head(threads, *all, [=](const Head& head, float* space) {
    const Size sequence = head.keys * all->width;
    float *key_columns = space, *value_columns = space + sequence, *key_rows = space + 2 * sequence;
    float *block = space + 3 * sequence, *grads = block + kQueries * head.keys, *rows = grads + kQueries * head.keys;
    head.pack_columns(all->key, key_columns);
    head.pack_columns(all->value, value_columns);
    head.pack_rows(all->key, 0, head.tokens, key_rows);
    for (Size first = 0; first < head.tokens; first += kQueries) {
      const Size count = least(kQueries, head.tokens - first);
      head.probabilities(first, count, key_columns, block);
      head.pack_rows(given, first, count, rows);
      head.mix({block, 1, head.keys, count}, rows, {of_value, stride}, 0, head.tokens, first > 0);

      head.dots(given, first, count, value_columns, grads);
      head.through_softmax(count, block, grads);
      head.mix({grads, head.keys, 1, head.tokens}, key_rows, {of_query, stride}, first, count);
      head.pack_rows(all->query, first, count, rows);
      head.mix({grads, 1, head.keys, count}, rows, {of_key, stride}, 0, head.tokens, first > 0);
    }
  });
}
