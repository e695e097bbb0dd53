// The loops of ops/recurrent_loops.py, which describes the arguments. All arrays are contiguous.

#include "vectors.h"

namespace {

// The rows of a batch never meet, so each thread takes some of them through all steps.
struct Share {
  Size first, last, rows, size;

  // result = start + x times the weights. A row of x has `depth` numbers, and one of the result `columns`.
  void multiply(const float* x, Size depth, const float* panels, const float* start, float* result,
                Size columns) const {
    const Left left{x + first * depth, depth, 1, depth};
    for (Size j = 0, place = first * columns; j < columns; j += kWidth, place += kWidth)
      times_panel(left, last - first, panels + j * depth, start + place, result + place, columns);
  }

  // Calls `each` with a vector's place among the states, and with that of its first gate.
  template <class Each>
  void vectors(Size t, Size gates, Each each) const {
    for (Size row = t * rows + first; row < t * rows + last; ++row)
      for (Size j = 0; j < size; j += kLanes) each(row * size + j, row * gates * size + j);
  }
};

template <class Loop>
bool share_out(Size threads, Size rows, Size size, Loop loop) {
  threads = std::min(threads, rows);
#pragma omp parallel for num_threads(threads)
  for (Size part = 0; part < threads; ++part)
    loop(Share{rows * part / threads, rows * (part + 1) / threads, rows, size});
  return true;
}

}  // namespace

extern "C" bool rnn(Size threads, Size steps, Size rows, Size size, Size rectified, const float* projected,
                    const float* panels, float* states) {
  const Size step = rows * size;
  return share_out(threads, rows, size, [=](Share share) {
    for (Size t = 0; t < steps; ++t) {
      share.multiply(states + t * step, size, panels, projected + t * step, states + (t + 1) * step, size);
      share.vectors(t + 1, 1, [=](Size s, Size) {
        const Vector sum = at(states + s);
        put(states + s, rectified ? (sum < 0.f ? Vector{} : sum) : tanh(sum));
      });
    }
  });
}

extern "C" bool gru(Size threads, Size steps, Size rows, Size size, const float* projected, const float* panels,
                    float* states, float* gates, float* candidates) {
  const Size step = rows * size;
  return share_out(threads, rows, size, [=](Share share) {
    for (Size t = 0; t < steps; ++t) {
      share.multiply(states + t * step, size, panels, gates + 3 * t * step, gates + 3 * t * step, 3 * size);
      share.vectors(t, 3, [=](Size, Size g) {
        for (Size place : {g, g + size}) put(gates + place, sigmoid(at(gates + place) + at(projected + place)));
      });
      share.vectors(t, 3, [=](Size s, Size g) {
        const Vector candidate = tanh(at(projected + g + 2 * size) + at(gates + g + size) * at(gates + g + 2 * size));
        put(candidates + s, candidate);
        put(states + s + step, (1.f - at(gates + g)) * candidate + at(gates + g) * at(states + s));
      });
    }
  });
}

extern "C" bool recurrent_backward(Size threads, Size steps, Size rows, Size size, Size count, const float* gains,
                                   const float* kept, const float* panels, float* of_gates, float* of_states) {
  const Size step = rows * size;
  return share_out(threads, rows, size, [=](Share share) {
    for (Size t = steps - 1; t >= 0; --t) {
      share.vectors(t, count, [=](Size s, Size g) {
        const Vector slope = at(of_states + s + step);
        for (Size place = g; place < g + count * size; place += size) put(of_gates + place, at(gains + place) * slope);
        if (kept) put(of_states + s, at(of_states + s) + at(kept + s) * slope);
      });
      float* earlier = of_states + t * step;
      share.multiply(of_gates + count * t * step, count * size, panels, earlier, earlier, size);
    }
  });
}

extern "C" bool lstm(Size threads, Size steps, Size rows, Size size, const float* projected, const float* panels,
                     float* states, float* memories, float* gates, float* squashed) {
  const Size step = rows * size;
  return share_out(threads, rows, size, [=](Share share) {
    for (Size t = 0; t < steps; ++t) {
      share.multiply(states + t * step, size, panels, projected + 4 * t * step, gates + 4 * t * step, 4 * size);
      // In two passes, as the processor overlaps short chains of dependent results better than long ones.
      share.vectors(t, 4, [=](Size s, Size g) {
        const Vector admit = sigmoid(at(gates + g)), keep = sigmoid(at(gates + g + 2 * size));
        const Vector candidate = tanh(at(gates + g + 3 * size));
        put(gates + g, admit), put(gates + g + 2 * size, keep), put(gates + g + 3 * size, candidate);
        put(memories + s + step, keep * at(memories + s) + admit * candidate);
      });
      share.vectors(t, 4, [=](Size s, Size g) {
        const Vector emit = sigmoid(at(gates + g + size)), shown = tanh(at(memories + s + step));
        put(gates + g + size, emit), put(squashed + s, shown), put(states + s + step, emit * shown);
      });
    }
  });
}

// `of_state` and `of_memory` start as the slopes of the last states, and end as those of the first.
extern "C" bool lstm_backward(Size threads, Size steps, Size rows, Size size, const float* given, const float* panels,
                              const float* memories, const float* gates, const float* squashed, float* of_gates,
                              float* of_state, float* of_memory) {
  const Size step = rows * size;
  return share_out(threads, rows, size, [=](Share share) {
    for (Size t = steps - 1; t >= 0; --t) {
      share.vectors(t, 4, [=](Size s, Size g) {
        const Vector admit = at(gates + g), emit = at(gates + g + size), keep = at(gates + g + 2 * size);
        const Vector candidate = at(gates + g + 3 * size), shown = at(squashed + s);
        const Vector slope = at(of_state + s - t * step);
        const Vector memory_slope = at(of_memory + s - t * step) + slope * emit * (1.f - shown * shown);
        put(of_gates + g, memory_slope * candidate * admit * (1.f - admit));
        put(of_gates + g + size, slope * shown * emit * (1.f - emit));
        put(of_gates + g + 2 * size, memory_slope * at(memories + s) * keep * (1.f - keep));
        put(of_gates + g + 3 * size, memory_slope * admit * (1.f - candidate * candidate));
        put(of_memory + s - t * step, memory_slope * keep);
      });
      share.multiply(of_gates + 4 * t * step, 4 * size, panels, given + t * step, of_state, size);
    }
  });
}
