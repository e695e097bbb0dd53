// A large matrix product, for kernels/products.py. Either side may lie in memory by rows or by columns.
//
// A block of the right side is packed in strips, and stays in the second-level cache while the rows of the left side
// pass by, a few at a time. Each result is summed in one order, whatever the number of threads.

#include "vectors.h"

namespace {

constexpr int kRows = 6, kVectors = kLanes / 4;  // of a tile, whose sums take three quarters of the registers
constexpr int kStrip = kVectors * kLanes;
constexpr Size kDepth = 384, kColumns = 24 * kLanes;  // the most in a block

struct Matrix {
  const float* data;
  Size row, column;  // the strides, of which one is 1

  Matrix from(Size i, Size j) const { return {data + i * row + j * column, row, column}; }
};

// Copies up to `kStrip` columns into a strip, and fills it up with zeros.
void pack_strip(Matrix b, Size depth, Size columns, float* strip) {
  Size k = 0;
  if (b.row == 1) {
    for (; k + kLanes <= depth; k += kLanes)
      for (Size j = 0; j < kStrip; j += kLanes)
        transpose_square(b.from(k, j).data, b.column, columns - j, strip + k * kStrip + j, kStrip);
  }
  for (; k < depth; ++k)
    for (Size j = 0; j < kStrip; ++j) strip[k * kStrip + j] = j < columns ? *b.from(k, j).data : 0;
}

void pack_block(Matrix b, Size depth, Size columns, float* block) {
  Size whole = 0;
  if (b.column == 1) {  // row by row, as it lies in memory
    whole = columns - columns % kStrip;
    for (Size k = 0; k < depth; ++k)
      for (Size j = 0; j < whole; j += kStrip)
#pragma GCC unroll 4
        for (int v = 0; v < kStrip; v += kLanes) put(block + j * depth + k * kStrip + v, at(b.from(k, j + v).data));
  }
  for (Size j = whole; j < columns; j += kStrip) pack_strip(b.from(0, j), depth, columns - j, block + j * depth);
}

// Copies up to `kRows` rows column by column, and fills them up with zeros.
Matrix packed_rows(Matrix a, Size rows, Size depth, float* space) {
  if (rows == kRows && a.row == 1) {
    for (Size k = 0; k < depth; ++k) {
      __builtin_memcpy(space + k * kRows, a.from(0, k).data, 4 * kRows);
      __builtin_prefetch(a.from(3 * kRows, k).data, 0, 2);
    }
  } else {
    for (Size k = 0; k < depth; ++k)
      for (Size i = 0; i < kRows; ++i) space[k * kRows + i] = i < rows ? *a.from(i, k).data : 0;
  }
  return {space, 1, kRows};
}

// One tile of the result: `start` plus some rows times a strip. The rows of `start` are `start_row` apart.
__attribute__((noinline)) void multiply_tile(Matrix a, const float* strip, Size depth, const float* start,
                                             Size start_row, float* result, Size result_row) {
  Vector sums[kRows][kVectors] = {};
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < kStrip; j += 16) __builtin_prefetch(result + i * result_row + j, 1, 2);
  const float* left = a.data;
#pragma GCC unroll 2
  for (const float* end = strip + depth * kStrip; strip != end; strip += kStrip, left += a.column) {
    Vector right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = at(strip + v * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[i][v] += left[i * a.row] * right[v];
  }
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      put(result + i * result_row + v * kLanes, sums[i][v] + at(start + i * start_row + v * kLanes));
}

// The same for a tile that the result's edge cuts off.
void multiply_edge(Matrix a, const float* strip, Size depth, const float* start, Size start_row, float* result,
                   Size result_row, Size rows, Size columns) {
  float whole[kRows * kStrip] = {};
  for (Size i = 0; i < rows; ++i) __builtin_memcpy(whole + i * kStrip, start + i * start_row, 4 * columns);
  multiply_tile(a, strip, depth, whole, kStrip, whole, kStrip);
  for (Size i = 0; i < rows; ++i) __builtin_memcpy(result + i * result_row, whole + i * kStrip, 4 * columns);
}

// Multiplies all rows by one packed block.
void multiply_block(Matrix a, Size rows, const float* block, Size depth, Size columns, Matrix start, float* result,
                    Size result_row) {
  float space[kRows * kDepth];
  for (Size i = 0; i < rows; i += kRows) {
    const Size height = least(kRows, rows - i);
    Matrix left = a.from(i, 0);
    if (height < kRows || a.column != 1) left = packed_rows(left, height, depth, space);
    for (Size j = 0; j < columns; j += kStrip) {
      const float *strip = block + j * depth, *first = start.from(i, j).data;
      float* place = result + i * result_row + j;
      if (height == kRows && j + kStrip <= columns)
        multiply_tile(left, strip, depth, first, start.row, place, result_row);
      else
        multiply_edge(left, strip, depth, first, start.row, place, result_row, height, least(kStrip, columns - j));
    }
  }
}

// One thread's part of the product.
void multiply(Matrix a, Matrix b, Size rows, Size inner, Size columns, const float* bias, float* result,
              Size result_row, float* block) {
  static const float zeros[kColumns] = {};
  const Size step = pieces(pieces(inner, pieces(inner, kDepth)), kLanes) * kLanes;  // blocks of even depth
  for (Size j = 0; j < columns; j += kColumns) {
    const Size width = least(kColumns, columns - j);
    for (Size k = 0; k < inner; k += step) {
      const Size depth = least(step, inner - k);
      pack_block(b.from(k, j), depth, width, block);
      Matrix start{result + j, result_row, 1};
      if (k == 0) start = {bias ? bias + j : zeros, 0, 1};
      multiply_block(a.from(0, k), rows, block, depth, width, start, result + j, result_row);
    }
  }
}

}  // namespace

// result = left times right, plus the bias unless that is null. No size is 0.
extern "C" bool product(Size threads, Size rows, Size inner, Size columns, const float* left, Size left_row,
                        Size left_column, const float* right, Size right_row, Size right_column, const float* bias,
                        float* result) {
  const Matrix a{left, left_row, left_column}, b{right, right_row, right_column};
  const Space blocks(threads * kDepth * kColumns);
  if (!blocks) return false;
  // The threads share out the larger side, since each of them has to read all of the other.
  const Size strips = pieces(columns, kStrip), tiles = pieces(rows, kRows);
  const bool by_columns = columns > rows;
#pragma omp parallel for num_threads(threads)
  for (Size part = 0; part < threads; ++part) {
    Size top = 0, bottom = rows, first = 0, last = columns;
    if (by_columns) {
      first = strips * part / threads * kStrip;
      last = least(columns, strips * (part + 1) / threads * kStrip);
    } else {
      top = tiles * part / threads * kRows;
      bottom = least(rows, tiles * (part + 1) / threads * kRows);
    }
    multiply(a.from(top, 0), b.from(0, first), bottom - top, inner, last - first, bias ? bias + first : nullptr,
             result + top * columns + first, columns, blocks.get() + part * kDepth * kColumns);
  }
  return true;
}
