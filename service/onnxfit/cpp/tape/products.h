// The product of small or narrow matrices of floats, on which matrix libraries spend more time preparing than computing.

#pragma once

#include "vectors.h"

constexpr int kFloats = kLanes<float>;

struct Matrix {
  float* data;
  Word row, column;  // strides

  float& at(Word i, Word j) const { return data[i * row + j * column]; }
  Matrix from(Word i, Word j) const { return {&at(i, j), row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

inline Word padded(Word size) { return (size + kFloats - 1) / kFloats * kFloats; }

// Load a vector that several products use. GCC would load it again for each of them, which makes loads the limit.
INLINE Floats load_once(const float* place) {
  Floats vector = load(place);
#if defined(__SSE2__)
  asm("" : "+v"(vector));
#endif
  return vector;
}

// A copy whose rows are contiguous, and filled up with zeros to whole vectors.
inline Matrix packed(Matrix source, Word rows, Word columns, float* space) {
  const Word width = padded(columns);
  for (Word i = 0; i < rows; ++i) {
    store(space + (i + 1) * width - kFloats, Floats{});
    if (source.column == 1) __builtin_memcpy(space + i * width, &source.at(i, 0), columns * sizeof(float));
    else
#pragma GCC unroll 4
      for (Word j = 0; j < columns; ++j) space[i * width + j] = source.at(i, j);
  }
  return {space, width, 1};
}

// Rows x Vectors of c, as sums of one number of a times a piece of a row of b. They stay in registers throughout.
template <int Rows, int Vectors>
void tile(Matrix a, Matrix b, Matrix c, Word depth, Word columns) {
  constexpr int kWhole = (Vectors - 1) * kFloats;  // the columns before the last vector, which may be a partial one
  const Word last = up_to_a_vector<float>(columns - kWhole);
  Floats sums[Rows][Vectors] = {};
  for (Word k = 0; k < depth; ++k) {
    const float* piece = b.data + k * b.row;
    const Floats right = kHasMasks ? load_first(piece + kWhole, last) : load_once(piece + kWhole);
    const Floats left = Vectors > 1 ? load_once(piece) : right;
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      if (Vectors > 1) sums[i][0] += a.at(i, k) * left;
      sums[i][Vectors - 1] += a.at(i, k) * right;
    }
  }
  float found[Rows][Vectors * kFloats];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    float* row = c.column == 1 ? &c.at(i, 0) : found[i];
    if (Vectors > 1) store(row, sums[i][0]);
    store_first(row + kWhole, last, sums[i][Vectors - 1]);
  }
  if (c.column != 1)
    for (Word j = 0; j < kWhole + last; ++j)
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) c.at(i, j) = found[i][j];
}

inline bool is_ready(Matrix b, Word columns) { return b.column == 1 && (kHasMasks || columns % kFloats == 0); }

inline void by_tiles(Matrix a, Matrix b, Matrix c, Word rows, Word depth, Word columns, float* space) {
  static constexpr decltype(&tile<1, 1>) tiles[2][6] = {
      {tile<1, 1>, tile<2, 1>, tile<3, 1>, tile<4, 1>, tile<5, 1>, tile<6, 1>},
      {tile<1, 2>, tile<2, 2>, tile<3, 2>, tile<4, 2>, tile<5, 2>, tile<6, 2>}};
  if (!is_ready(b, columns)) b = packed(b, depth, columns, space);
  const Word strips = (rows + 5) / 6;
  const Word height = rows / strips, taller = rows % strips;  // even shares, since a low tile waits on its own sums
  for (Word j = 0; j < columns; j += 2 * kFloats)
    for (Word strip = 0, i = 0; strip < strips; i += height + (strip++ < taller)) {
      const auto compute = tiles[columns - j > kFloats][height + (strip < taller) - 1];
      compute(a.from(i, 0), b.from(0, j), c.from(i, j), depth, columns - j);
    }
}

constexpr int kDotRows = kVectorBytes == 64 ? 4 : 2;  // as many as the registers allow

// Up to kDotRows x Columns of c, as dot products of rows of a and rows of b. No lane is wasted, however narrow c is.
template <int Columns>
void dots(Matrix a, Matrix b, Matrix c, Word rows, Word depth) {
  Word row[kDotRows];  // the last one stands in for any that are missing
  for (int i = 0; i < kDotRows; ++i) row[i] = i < rows ? i : rows - 1;
  Floats sums[kDotRows][Columns] = {};
  const auto add = [&](Word k, auto read) __attribute__((always_inline)) {
    Floats left[kDotRows];
#pragma GCC unroll 4
    for (int i = 0; i < kDotRows; ++i) left[i] = read(a.data + row[i] * a.row + k);
#pragma GCC unroll 8
    for (int j = 0; j < Columns; ++j) {
      const Floats right = load_once(b.data + j * b.row + k);
#pragma GCC unroll 4
      for (int i = 0; i < kDotRows; ++i) sums[i][j] += left[i] * right;
    }
  };
  const Word whole = depth - depth % kFloats;
  for (Word k = 0; k < whole; k += kFloats) add(k, [](const float* place) { return load(place); });
  if (whole < depth) add(whole, [&](const float* place) { return load_first(place, depth - whole); });
  Floats found[kDotRows][Columns];  // `sums` must not be indexed by a variable, or it would leave the registers
  __builtin_memcpy(found, sums, sizeof sums);
  for (int i = 0; i < kDotRows && i < rows; ++i)
    for (int j = 0; j < Columns; ++j) c.at(i, j) = fold<float, Sum>(found[i][j]);
}

inline void by_dots(Matrix a, Matrix b, Matrix c, Word rows, Word depth, Word columns, float* space) {
  b = packed(b.transposed(), columns, depth, space);  // which also keeps each load within one cache line
  for (Word i = 0; i < rows; i += kDotRows) {
    Word j = 0;
    for (; j + 5 <= columns; j += 5) dots<5>(a.from(i, 0), b.from(j, 0), c.from(i, j), rows - i, depth);
    for (; j + 2 <= columns; j += 2) dots<2>(a.from(i, 0), b.from(j, 0), c.from(i, j), rows - i, depth);
    if (j < columns) dots<1>(a.from(i, 0), b.from(j, 0), c.from(i, j), rows - i, depth);
  }
}

// The costs are in vector multiplications, and a number moved on its own counts as two.
inline Word cost_by_tiles(Matrix b, Matrix c, Word rows, Word depth, Word columns) {
  const Word moved = (is_ready(b, columns) ? 0 : depth * columns) + (c.column == 1 ? 0 : rows * columns);
  return rows * depth * padded(columns) / kFloats + 2 * moved;
}

inline Word cost_by_dots(Matrix a, Matrix b, Word rows, Word depth, Word columns) {
  constexpr Word kFold = 12;
  if (a.column != 1) return __INTPTR_MAX__;
  return rows * columns * (padded(depth) / kFloats + kFold) + (b.row == 1 ? padded(depth) / kFloats + kFold : 2 * depth) * columns;
}

// Operands: c, a, b, and space to pack either side in.
// Sizes: the number of products, rows, depth and columns; then the three strides of c, of a and of b.
KERNEL(product) {
  const Word* sizes = sizes_after(operands, 4);
  const Word products = sizes[0], rows = sizes[1], depth = sizes[2], columns = sizes[3];
  float* space = operands[3].at<float>(frame);
  for (Word number = 0; number < products; ++number) {
    const auto matrix = [&](int which) {
      const Word* strides = sizes + 4 + 3 * which;
      return Matrix{operands[which].at<float>(frame) + number * strides[0], strides[1], strides[2]};
    };
    const Matrix c = matrix(0), a = matrix(1), b = matrix(2);
    const Word straight = cost_by_tiles(b, c, rows, depth, columns);
    const Word turned = cost_by_tiles(a.transposed(), c.transposed(), columns, depth, rows);
    const Word dotted = cost_by_dots(a, b, rows, depth, columns);
    if (dotted < straight && dotted < turned) by_dots(a, b, c, rows, depth, columns, space);
    else if (straight <= turned) by_tiles(a, b, c, rows, depth, columns, space);
    else by_tiles(b.transposed(), a.transposed(), c.transposed(), columns, depth, rows, space);
  }
  return nullptr;
}
