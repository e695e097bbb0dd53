// The loops of ops/recurrent/loops.py, which describes the arguments. All arrays are contiguous.

#include <initializer_list>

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
  threads = least(threads, rows);
#pragma omp parallel for num_threads(threads)
  for (Size part = 0; part < threads; ++part)
    loop(Share{rows * part / threads, rows * (part + 1) / threads, rows, size});
  return true;
}

}  // namespace

extern "C" bool rnn(Size threads, Size steps, Size rows, Size size, Size use_relu, const float* projected,
                    const float* panels, float* states) {
  const Size step = rows * size;
  return share_out(threads, rows, size, [=](Share share) {
    for (Size t = 0; t < steps; ++t) {
      share.multiply(states + t * step, size, panels, projected + t * step, states + (t + 1) * step, size);
      share.vectors(t + 1, 1, [=](Size s, Size) {
        const Vector sum = at(states + s);
        put(states + s, use_relu ? (sum < 0.f ? Vector{} : sum) : tanh(sum));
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

extern "C" bool recurrent_backward(Size threads, Size steps, Size rows, Size size, Size count, const float* derivatives,
                                   const float* carry, const float* panels, float* grad_gates, float* grad_states) {
  const Size step = rows * size;
  return share_out(threads, rows, size, [=](Share share) {
    for (Size t = steps - 1; t >= 0; --t) {
      share.vectors(t, count, [=](Size s, Size g) {
        const Vector grad = at(grad_states + s + step);
        for (Size place = g; place < g + count * size; place += size)
          put(grad_gates + place, at(derivatives + place) * grad);
        if (carry) put(grad_states + s, at(grad_states + s) + at(carry + s) * grad);
      });
      float* earlier = grad_states + t * step;
      share.multiply(grad_gates + count * t * step, count * size, panels, earlier, earlier, size);
    }
  });
}

extern "C" bool lstm(Size threads, Size steps, Size rows, Size size, const float* projected, const float* panels,
                     float* states, float* cells, float* gates, float* tanh_cells) {
  const Size step = rows * size;
  return share_out(threads, rows, size, [=](Share share) {
    for (Size t = 0; t < steps; ++t) {
      share.multiply(states + t * step, size, panels, projected + 4 * t * step, gates + 4 * t * step, 4 * size);
      // In two passes, as the processor overlaps short chains of dependent results better than long ones.
      share.vectors(t, 4, [=](Size s, Size g) {
        const Vector input = sigmoid(at(gates + g)), forget = sigmoid(at(gates + g + 2 * size));
        const Vector candidate = tanh(at(gates + g + 3 * size));
        put(gates + g, input), put(gates + g + 2 * size, forget), put(gates + g + 3 * size, candidate);
        put(cells + s + step, forget * at(cells + s) + input * candidate);
      });
      share.vectors(t, 4, [=](Size s, Size g) {
        const Vector output = sigmoid(at(gates + g + size)), tanh_cell = tanh(at(cells + s + step));
        put(gates + g + size, output), put(tanh_cells + s, tanh_cell), put(states + s + step, output * tanh_cell);
      });
    }
  });
}

// `grad_state` and `grad_cell` start as the gradients of the last states, and end as those of the first.
extern "C" bool lstm_backward(Size threads, Size steps, Size rows, Size size, const float* grad_output,
                              const float* panels, const float* cells, const float* gates, const float* tanh_cells,
                              float* grad_gates, float* grad_state, float* grad_cell) {
  const Size step = rows * size;
  return share_out(threads, rows, size, [=](Share share) {
    for (Size t = steps - 1; t >= 0; --t) {
      share.vectors(t, 4, [=](Size s, Size g) {
        const Vector input = at(gates + g), output = at(gates + g + size), forget = at(gates + g + 2 * size);
        const Vector candidate = at(gates + g + 3 * size), tanh_cell = at(tanh_cells + s);
        const Vector grad = at(grad_state + s - t * step);
        const Vector cell_grad = at(grad_cell + s - t * step) + grad * output * (1.f - tanh_cell * tanh_cell);
        put(grad_gates + g, cell_grad * candidate * input * (1.f - input));
        put(grad_gates + g + size, grad * tanh_cell * output * (1.f - output));
        put(grad_gates + g + 2 * size, cell_grad * at(cells + s) * forget * (1.f - forget));
        put(grad_gates + g + 3 * size, cell_grad * input * (1.f - candidate * candidate));
        put(grad_cell + s - t * step, cell_grad * forget);
      });
      share.multiply(grad_gates + 4 * t * step, 4 * size, panels, grad_output + t * step, grad_state, size);
    }
  });
}
