// What a small compiled step needs beside the compiler's kernels, so that many steps run with no Python between them.
// native.py describes the arguments.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

using Word = intptr_t;                       // an address or a size
using Entry = const char* (*)(const Word*);  // returns null, or why it failed

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
// It may lie at any float's address. With `using`, clang would drop that, and crash on such an address.
typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

struct Matrix {
  float* data;
  Word row, column;  // strides

  float& at(Word i, Word j) const { return data[i * row + j * column]; }
  Matrix from(Word i, Word j) const { return {&at(i, j), row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

Word padded(Word size) { return (size + kLanes - 1) / kLanes * kLanes; }

// A copy whose rows are contiguous, and filled up with zeros to whole vectors.
Matrix packed(Matrix source, Word rows, Word columns) {
  static thread_local std::vector<float> space;
  const Word width = padded(columns);
  if (space.size() < size_t(rows * width)) space.resize(rows * width);
  float* __restrict copy = space.data();
  for (Word i = 0; i < rows; ++i) {
    *reinterpret_cast<Vector*>(copy + (i + 1) * width - kLanes) = Vector{};
    for (Word j = 0; j < columns; ++j) copy[i * width + j] = source.at(i, j);
  }
  return {copy, width, 1};
}

// Rows x Vectors of c, as sums of one number of a times a piece of a row of b. They stay in registers throughout.
template <int Rows, int Vectors>
void tile(Matrix a, Matrix b, Matrix c, Word depth, Word columns) {
  Vector sums[Rows][Vectors] = {};
  for (Word k = 0; k < depth; ++k) {
    const Vector* piece = reinterpret_cast<const Vector*>(b.data + k * b.row);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; ++v) sums[i][v] += a.at(i, k) * piece[v];
  }
  float found[Rows][Vectors * kLanes];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) *reinterpret_cast<Vector*>(found[i] + v * kLanes) = sums[i][v];
  if (c.column == 1 && columns >= Vectors * kLanes) {
    for (int i = 0; i < Rows; ++i) std::memcpy(&c.at(i, 0), found[i], sizeof found[i]);
  } else {
    for (Word j = 0; j < std::min<Word>(columns, Vectors * kLanes); ++j)
      for (int i = 0; i < Rows; ++i) c.at(i, j) = found[i][j];
  }
}

template <int Vectors>
void strip(Matrix a, Matrix b, Matrix c, Word rows, Word depth, Word columns) {
  static constexpr void (*tiles[])(Matrix, Matrix, Matrix, Word, Word) = {
      tile<1, Vectors>, tile<2, Vectors>, tile<3, Vectors>, tile<4, Vectors>, tile<5, Vectors>, tile<6, Vectors>};
  for (Word i = 0, left = (rows + 5) / 6; left; --left) {
    const Word height = (rows - i + left - 1) / left;  // even shares, since a low tile waits on its own sums
    tiles[height - 1](a.from(i, 0), b, c.from(i, 0), depth, columns);
    i += height;
  }
}

bool is_ready(Matrix b, Word columns) { return b.column == 1 && columns % kLanes == 0; }

void by_tiles(Matrix a, Matrix b, Matrix c, Word rows, Word depth, Word columns) {
  if (!is_ready(b, columns)) b = packed(b, depth, columns);
  for (Word j = 0; j < columns; j += 2 * kLanes)
    (columns - j > kLanes ? strip<2> : strip<1>)(a, b.from(0, j), c.from(0, j), rows, depth, columns - j);
}

// Rows x Columns of c, as dot products of rows of a and rows of b. No lane is wasted, however few columns c has.
template <int Rows, int Columns>
void dots(Matrix a, Matrix b, Matrix c, Word depth) {
  Vector sums[Rows][Columns] = {};
  const Word whole = depth - depth % kLanes;
  for (Word k = 0; k < whole; k += kLanes)
#pragma GCC unroll 8
    for (int j = 0; j < Columns; ++j)
#pragma GCC unroll 2
      for (int i = 0; i < Rows; ++i)
        sums[i][j] += *reinterpret_cast<const Vector*>(a.data + i * a.row + k) *
                      *reinterpret_cast<const Vector*>(b.data + j * b.row + k);
#pragma GCC unroll 2
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 8
    for (int j = 0; j < Columns; ++j) {
      float sum = 0;
      for (int lane = 0; lane < kLanes; ++lane) sum += sums[i][j][lane];
      for (Word k = whole; k < depth; ++k) sum += a.at(i, k) * b.at(j, k);
      c.at(i, j) = sum;
    }
}

void by_dots(Matrix a, Matrix b, Matrix c, Word rows, Word depth, Word columns) {
  static constexpr void (*blocks[2][5])(Matrix, Matrix, Matrix, Word) = {
      {dots<1, 1>, dots<1, 2>, dots<1, 3>, dots<1, 4>, dots<1, 5>},
      {dots<2, 1>, dots<2, 2>, dots<2, 3>, dots<2, 4>, dots<2, 5>}};
  b = b.row == 1 ? b.transposed() : packed(b.transposed(), columns, depth);
  for (Word i = 0; i < rows; i += 2)
    for (Word j = 0; j < columns; j += 5)
      blocks[i + 1 < rows][std::min<Word>(columns - j, 5) - 1](a.from(i, 0), b.from(j, 0), c.from(i, j), depth);
}

// The costs are in vector multiplications, and a number moved on its own counts as two.
Word cost_by_tiles(Matrix b, Matrix c, Word rows, Word depth, Word columns) {
  const Word moved = (is_ready(b, columns) ? 0 : depth * columns) + (is_ready(c, columns) ? 0 : rows * columns);
  return rows * depth * padded(columns) / kLanes + 2 * moved;
}

Word cost_by_dots(Matrix a, Matrix b, Word rows, Word depth, Word columns) {
  const Word each = depth / kLanes + 2 * (kLanes + depth % kLanes);
  return a.column == 1 ? rows * columns * each + (b.row == 1 ? 0 : 2 * depth * columns) : INTPTR_MAX;
}

Matrix matrix_at(const Word* words) { return {reinterpret_cast<float*>(words[0]), words[1], words[2]}; }

void copy_row(char* to, const char* from, Word bytes) {
  if (bytes == 4) std::memcpy(to, from, 4);  // a known size needs no call
  else if (bytes == 8) std::memcpy(to, from, 8);
  else std::memcpy(to, from, bytes);
}

void gather(char* to, const char* from, Word bytes, const int64_t* places, Word count) {
  const Word ahead = bytes > 512 ? 1 : 8;
  for (Word i = 0; i < count; ++i) {
    if (i + ahead < count)
      for (Word line = 0; line < std::min<Word>(bytes, 4096); line += 64)
        __builtin_prefetch(from + places[i + ahead] * bytes + line);
    copy_row(to + i * bytes, from + places[i] * bytes, bytes);
  }
}

constexpr const char* kOutOfBounds = "an index is out of bounds";

struct RowsAt {
  char* table;
  const int64_t* indices;
  char* rows;
  Word table_rows, count, bytes;

  explicit RowsAt(const Word* words)
      : table(reinterpret_cast<char*>(words[0])), indices(reinterpret_cast<const int64_t*>(words[1])),
        rows(reinterpret_cast<char*>(words[2])), table_rows(words[3]), count(words[4]), bytes(words[5]) {}

  bool is_within_table() const {
    return std::all_of(indices, indices + count, [&](int64_t index) { return 0 <= index && index < table_rows; });
  }
};

}  // namespace

extern "C" const char* multiply(const Word* words) {
  const Word rows = words[0], depth = words[1], columns = words[2];
  const Matrix a = matrix_at(words + 3), b = matrix_at(words + 6), c = matrix_at(words + 9), bias = matrix_at(words + 12);
  const Word straight = cost_by_tiles(b, c, rows, depth, columns);
  const Word turned = cost_by_tiles(a.transposed(), c.transposed(), columns, depth, rows);
  if (cost_by_dots(a, b, rows, depth, columns) < std::min(straight, turned)) by_dots(a, b, c, rows, depth, columns);
  else if (straight <= turned) by_tiles(a, b, c, rows, depth, columns);
  else by_tiles(b.transposed(), a.transposed(), c.transposed(), columns, depth, rows);
  if (bias.data)
    for (Word i = 0; i < rows; ++i)
      for (Word j = 0; j < columns; ++j) c.at(i, j) += bias.at(i, j);
  return nullptr;
}

extern "C" const char* take_rows(const Word* words) {
  const RowsAt at(words);
  if (!at.is_within_table()) return kOutOfBounds;
  gather(at.rows, at.table, at.bytes, at.indices, at.count);
  return nullptr;
}

extern "C" const char* write_rows(const Word* words) {
  const RowsAt at(words);
  if (!at.is_within_table()) return kOutOfBounds;
  for (Word i = 0; i < at.count; ++i) copy_row(at.table + at.indices[i] * at.bytes, at.rows + i * at.bytes, at.bytes);
  return nullptr;
}

extern "C" const char* sum_rows(const Word* words) {
  const RowsAt at(words);
  if (!at.is_within_table()) return kOutOfBounds;
  std::memset(at.table, 0, at.table_rows * at.bytes);
  for (Word i = 0; i < at.count; ++i) {
    float* __restrict sum = reinterpret_cast<float*>(at.table + at.indices[i] * at.bytes);
    const float* row = reinterpret_cast<const float*>(at.rows + i * at.bytes);
    for (Word j = 0; j < at.bytes / 4; ++j) sum[j] += row[j];
  }
  return nullptr;
}

// Each index gets the place where it first occurs.
extern "C" const char* shared_places(const Word* words) {
  const auto* indices = reinterpret_cast<const int64_t*>(words[0]);
  auto* places = reinterpret_cast<int64_t*>(words[1]);
  const Word count = words[2];
  int bits = 1;
  while ((Word(1) << bits) < 2 * count) ++bits;
  static thread_local std::vector<Word> firsts;  // a hash table
  firsts.assign(Word(1) << bits, -1);
  for (Word i = 0; i < count; ++i) {
    size_t slot = uint64_t(indices[i]) * 0x9E3779B97F4A7C15u >> (64 - bits);
    while (firsts[slot] >= 0 && indices[firsts[slot]] != indices[i]) slot = (slot + 1) & (firsts.size() - 1);
    places[i] = firsts[slot] = firsts[slot] < 0 ? i : firsts[slot];
  }
  return nullptr;
}

extern "C" const char* replay(const Word* words) {
  const Word steps = words[0], size = words[1];
  const auto* places = reinterpret_cast<const int64_t*>(words[2]);
  const auto *columns = reinterpret_cast<const Word*>(words[3]), *calls = reinterpret_cast<const Word*>(words[5]);
  const Word column_count = words[4], call_count = words[6];
  const Word *factors = words + 7, *measures = words + 10;
  const auto address = [](Word word) { return reinterpret_cast<char*>(word); };
  for (Word step = 0; step < steps; ++step) {
    for (const Word* each = columns; each < columns + 3 * column_count; each += 3)
      gather(address(each[0]), address(each[1]), each[2], places + step * size, size);
    std::memcpy(address(factors[0]), address(factors[1]) + step * factors[2], factors[2]);
    for (const Word* each = calls; each < calls + 2 * call_count; each += 2)
      if (const char* failure = reinterpret_cast<Entry>(each[0])(reinterpret_cast<const Word*>(each[1]))) return failure;
    std::memcpy(address(measures[1]) + step * measures[2], address(measures[0]), measures[2]);
  }
  return nullptr;
}
