// Winograd's convolution with tiles of 4x4, as in ops/spatial/winograd_tiles.py.
// Images are contiguous with their channels last, and those are a multiple of `kWidth`.

#include <omp.h>

#include "vectors.h"

namespace {

constexpr int kTile = 4, kSide = 6, kPoints = kSide * kSide;
constexpr Size kMostTiles = 96;  // at a time. Each block of them transforms the filters anew, which then stay cached.

// Lagrange's polynomials for the points 0, 1, -1, 1/2, -2 and infinity. The filters take their divisors.
constexpr float kInput[kSide][kSide] = {{1, -1.5, -2, 1.5, 1, 0}, {0, -1, .5, 2.5, 1, 0}, {0, 1, -2.5, .5, 1, 0},
                                        {0, -2, -1, 2, 1, 0},     {0, .5, -1, -.5, 1, 0}, {0, 1, -1.5, -2, 1.5, 1}};
constexpr float kFilter[kSide][3] = {{1, 0, 0},
                                     {1 / 3., 1 / 3., 1 / 3.},
                                     {-1 / 3., 1 / 3., -1 / 3.},
                                     {-16 / 15., -8 / 15., -4 / 15.},
                                     {1 / 15., -2 / 15., 4 / 15.},
                                     {0, 0, 1}};
constexpr float kOutput[kSide][kTile] = {{1, 0, 0, 0},       {1, 1, 1, 1},   {1, -1, 1, -1},
                                         {1, .5, .25, .125}, {1, -2, 4, -8}, {0, 0, 0, 1}};

// Applies a matrix, or its transpose, along both axes of a square. Unrolled, its zeros cost nothing.
template <int From, int To, class Factor, class Read, class Write>
[[gnu::always_inline]] inline void transform(Factor factor, Read read, Write write) {
  const auto along = [&](const Vector* values, int to) __attribute__((always_inline)) {
    Vector sum = -Vector{};  // adding to minus zero changes nothing, so the compiler drops it
#pragma GCC unroll 6
    for (int from = 0; from < From; ++from)
      if (factor(to, from) != 0) sum += factor(to, from) * values[from];
    return sum;
  };
  Vector half[To][From];
  for (int j = 0; j < From; ++j) {
    Vector column[From];
#pragma GCC unroll 6
    for (int i = 0; i < From; ++i) column[i] = read(i, j);
#pragma GCC unroll 6
    for (int i = 0; i < To; ++i) half[i][j] = along(column, i);
  }
  for (int i = 0; i < To; ++i) {
    Vector row[From];
#pragma GCC unroll 6
    for (int j = 0; j < From; ++j) row[j] = half[i][j];
#pragma GCC unroll 6
    for (int j = 0; j < To; ++j) write(i, j, along(row, j));
  }
}

// `stride` lies between the values of two points.
template <int From, const float (&Matrix)[kSide][From], class Read>
void to_points(Read read, float* values, Size stride) {
  transform<From, kSide>([](int to, int from) { return Matrix[to][from]; }, read,
                         [=](int i, int j, Vector value) { put(values + (i * kSide + j) * stride, value); });
}

template <int To, const float (&Matrix)[kSide][To], class Write>
void from_points(const float* values, Size stride, Write write) {
  transform<kSide, To>([](int to, int from) { return Matrix[from][to]; },
                       [=](int i, int j) { return at(values + (i * kSide + j) * stride); }, write);
}

struct Corner {
  Size image, row, column;
};

struct Images {
  float* data;
  Size height, width, channels, above, before;  // the last two are the padding

  // Null in the padding, and past the edges.
  float* pixel(Corner corner, int i, int j) const {
    const Size row = corner.row + i - above, column = corner.column + j - before;
    if (size_t(row) >= size_t(height) || size_t(column) >= size_t(width)) return nullptr;
    return data + ((corner.image * height + row) * width + column) * channels;
  }
};

// The tiles that cover the output, in even blocks. A block's values lie as [point][panel][tile][channel in panel].
struct Tiles {
  Size down, across, count, block;

  Tiles(Size images, const Images& output)
      : down((output.height + kTile - 1) / kTile), across((output.width + kTile - 1) / kTile) {
    count = images * down * across;
    const Size blocks = (count + kMostTiles - 1) / kMostTiles;
    block = (count + blocks - 1) / blocks;
  }

  Corner corner(Size tile) const { return {tile / across / down, tile / across % down * kTile, tile % across * kTile}; }

  // Between points. The gap keeps them from sharing a set of the cache.
  Size stride(Size channels) const { return block * channels + kWidth; }

  template <int Side, const float (&Matrix)[kSide][Side]>
  void spread(const Images& images, Size first, Size taken, float* values) const {
#pragma omp for
    for (Size tile = 0; tile < taken; ++tile) {
      const Corner place = corner(first + tile);
      float* own = values + tile * kWidth;
      const float* pixels[Side][Side];
      for (int i = 0; i < Side; ++i)
        for (int j = 0; j < Side; ++j) pixels[i][j] = images.pixel(place, i, j);
      for (Size c = 0; c < images.channels; c += kLanes)
        to_points<Side, Matrix>([&](int i, int j) { return pixels[i][j] ? at(pixels[i][j] + c) : Vector{}; },
                                own + (c - c % kWidth) * block + c % kWidth, stride(images.channels));
    }
  }
};

// The strides say how far apart the taps of two outputs, of two inputs and of one filter lie.
struct Filters {
  const float* data;
  Size output, input, tap;

  // One panel of outputs, as [point][input][output].
  void spread(Size first, Size inputs, float* values, Size stride) const {
    constexpr int kAtOnce = 8;  // a vector cannot be read quickly just after its parts were written
    for (Size start = 0; start < inputs; start += kAtOnce) {
      float taps[kAtOnce][9][kWidth];
      for (int k = 0; k < kWidth; ++k)
        for (int c = 0; c < kAtOnce; ++c)
#pragma GCC unroll 9
          for (int t = 0; t < 9; ++t) taps[c][t][k] = data[(first + k) * output + (start + c) * input + t * tap];
      for (int c = 0; c < kAtOnce; ++c)
        for (int k = 0; k < kWidth; k += kLanes)
          to_points<3, kFilter>([&](int i, int j) { return at(taps[c][i * 3 + j] + k); },
                                values + (start + c) * kWidth + k, stride);
    }
  }
};

bool convolve(int threads, Size images, Images x, Filters filters, const float* bias, Images y) {
  const Tiles tiles(images, y);
  const Size data_stride = tiles.stride(x.channels), filter_stride = (x.channels + 1) * kWidth;
  const Size product_stride = tiles.stride(kWidth), own = kPoints * (filter_stride + product_stride);
  const Space space(kPoints * data_stride + threads * own);
  if (!space) return false;
#pragma omp parallel num_threads(threads)
  for (Size first = 0; first < tiles.count; first += tiles.block) {
    float *data = space.get(), *panel = data + kPoints * data_stride + omp_get_thread_num() * own;
    float* products = panel + kPoints * filter_stride;
    const Size taken = least(tiles.block, tiles.count - first);
    tiles.spread<kSide, kInput>(x, first, taken, data);
#pragma omp for
    for (Size k = 0; k < y.channels; k += kWidth) {
      filters.spread(k, x.channels, panel, filter_stride);
      for (int p = 0; p < kPoints; ++p) {
        const Left left{data + p * data_stride, kWidth, 1, kWidth, x.channels / kWidth, tiles.block * kWidth};
        times_panel(left, taken, panel + p * filter_stride, nullptr, products + p * product_stride, kWidth);
      }
      for (Size tile = 0; tile < taken; ++tile) {
        const Corner corner = tiles.corner(first + tile);
        for (int half = 0; half < kWidth; half += kLanes) {
          const Vector offset = bias ? at(bias + k + half) : Vector{};
          from_points<kTile, kOutput>(products + tile * kWidth + half, product_stride, [&](int i, int j, Vector value) {
            if (float* pixel = y.pixel(corner, i, j)) put(pixel + k + half, value + offset);
          });
        }
      }
    }
  }
  return true;
}

bool weight_gradient(int threads, Size images, Images x, Images grad, float* result) {
  const Tiles tiles(images, grad);
  const Size data_stride = tiles.stride(x.channels), grad_stride = tiles.stride(grad.channels);
  constexpr Size kSumStride = (kWidth + 1) * kWidth;
  const Space space(kPoints * (data_stride + grad_stride + threads * kSumStride));
  if (!space) return false;
#pragma omp parallel num_threads(threads)
  for (Size first = 0; first < tiles.count; first += tiles.block) {
    float *data = space.get(), *grads = data + kPoints * data_stride;
    float* sums = grads + kPoints * (grad_stride + omp_get_thread_num() * kSumStride);
    const Size taken = least(tiles.block, tiles.count - first);
    tiles.spread<kSide, kInput>(x, first, taken, data);
    tiles.spread<kTile, kOutput>(grad, first, taken, grads);
#pragma omp for collapse(2)
    for (Size k = 0; k < grad.channels; k += kWidth)
      for (Size c = 0; c < x.channels; c += kWidth) {
        for (int p = 0; p < kPoints; ++p)
          times_panel({grads + p * grad_stride + k * tiles.block, 1, kWidth, taken}, kWidth,
                      data + p * data_stride + c * tiles.block, nullptr, sums + p * kSumStride, kWidth);
        for (int row = 0; row < kWidth; ++row) {
          float taps[9][kWidth];
          for (int half = 0; half < kWidth; half += kLanes)
            from_points<3, kFilter>(sums + row * kWidth + half, kSumStride,
                                    [&](int i, int j, Vector value) { put(taps[i * 3 + j] + half, value); });
          float* target = result + ((k + row) * x.channels + c) * 9;
          for (int column = 0; column < kWidth; ++column)
#pragma GCC unroll 9
            for (int t = 0; t < 9; ++t) target[column * 9 + t] = taps[t][column] + (first ? target[column * 9 + t] : 0);
        }
      }
  }
  return true;
}

}  // namespace

// `height` and `width` are the input's. Each function returns false if memory has run out.
extern "C" bool winograd(Size threads, Size images, Size inputs, Size height, Size width, Size outputs, Size above,
                         Size before, float* x, const float* weight, const float* bias, float* y) {
  return convolve(threads, images, {x, height, width, inputs, above, before}, {weight, inputs * 9, 9, 1}, bias,
                  {y, height + 2 * above - 2, width + 2 * before - 2, outputs, 0, 0});
}

// The input's gradient is a convolution too, with the filters turned round. Either result may be null.
extern "C" bool winograd_backward(Size threads, Size images, Size inputs, Size height, Size width, Size outputs,
                                  Size above, Size before, float* x, const float* weight, float* grad, float* grad_x,
                                  float* grad_weight) {
  const Size rows = height + 2 * above - 2, columns = width + 2 * before - 2;
  if (grad_x && !convolve(threads, images, {grad, rows, columns, outputs, 2 - above, 2 - before},
                          {weight + 8, 9, inputs * 9, -1}, nullptr, {grad_x, height, width, inputs, 0, 0}))
    return false;
  return !grad_weight || weight_gradient(threads, images, {x, height, width, inputs, above, before},
                                         {grad, rows, columns, outputs, 0, 0}, grad_weight);
}
