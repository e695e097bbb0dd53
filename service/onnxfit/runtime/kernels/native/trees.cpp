// Walks through trees, and adds up their leaves' values, for many rows. No sum's order depends on the threads.
//
// `leaves` has a byte for each row and tree: the leaf's number within its tree. Trees come in bags of equal size, each
// of which has a sum of its own. A leaf has a line of values.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace {

using Size = std::ptrdiff_t;
using Pair = float __attribute__((vector_size(8)));

// A leaf leads to itself, and its `feature` is 0.
struct Node {
  int32_t feature;
  float threshold;
  int32_t next[3];  // for a value above the threshold, one at or below it, and a missing one
  int32_t leaf;
};

constexpr Size kRowsInABlock = 128, kSideBySide = 8, kTreesInABlock = 64;

// Several rows go down a tree side by side, since each step waits for its loads and none can be predicted.
void walk_block(const Node* nodes, int32_t root, const float* x, Size width, Size rows, uint8_t* leaves, Size trees) {
  for (Size first = 0; first < rows; first += kSideBySide) {
    int32_t at[kSideBySide];
    const float* row[kSideBySide];
    for (Size lane = 0; lane < kSideBySide; ++lane) {
      at[lane] = root;
      row[lane] = x + std::min(first + lane, rows - 1) * width;
    }
    for (int32_t moved = 1; moved;) {
      moved = 0;
#pragma GCC unroll 8
      for (Size lane = 0; lane < kSideBySide; ++lane) {
        const Node& node = nodes[at[lane]];
        const float value = row[lane][node.feature];
        const int32_t next = node.next[(value <= node.threshold) + 2 * (value != value)];
        moved |= next ^ at[lane];
        at[lane] = next;
      }
    }
    for (Size lane = 0; lane < std::min(kSideBySide, rows - first); ++lane)
      leaves[(first + lane) * trees] = static_cast<uint8_t>(nodes[at[lane]].leaf);
  }
}

template <Size kLine>
using Line = std::conditional_t<kLine == 1, float, Pair>;

// A `kLine` of 0 stands for any length.
template <Size kLine>
void add_up(const uint8_t* leaves, const int32_t* firsts, Size trees, const float* values, Size line, float* sum) {
  if constexpr (kLine == 0) {
    std::fill_n(sum, line, 0.0f);
    for (Size tree = 0; tree < trees; ++tree) {
      const float* own = values + (firsts[tree] + leaves[tree]) * line;
#pragma omp simd
      for (Size at = 0; at < line; ++at) sum[at] += own[at];
    }
  } else {
    const auto* lines = reinterpret_cast<const Line<kLine>*>(values);
    Line<kLine> parts[4] = {};  // so that no addition waits for the one before it
    Size tree = 0;
    for (; tree + 4 <= trees; tree += 4)
#pragma GCC unroll 4
      for (Size part = 0; part < 4; ++part) parts[part] += lines[firsts[tree + part] + leaves[tree + part]];
    for (; tree < trees; ++tree) parts[0] += lines[firsts[tree] + leaves[tree]];
    *reinterpret_cast<Line<kLine>*>(sum) = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  }
}

template <Size kLine>
void hand_out(const uint8_t* leaves, const int32_t* firsts, Size trees, const float* given, Size line, float* sums) {
  if constexpr (kLine == 0) {
    for (Size tree = 0; tree < trees; ++tree) {
      float* own = sums + (firsts[tree] + leaves[tree]) * line;
#pragma omp simd
      for (Size at = 0; at < line; ++at) own[at] += given[at];
    }
  } else {
    const Line<kLine> added = *reinterpret_cast<const Line<kLine>*>(given);
#pragma GCC unroll 4
    for (Size tree = 0; tree < trees; ++tree) reinterpret_cast<Line<kLine>*>(sums)[firsts[tree] + leaves[tree]] += added;
  }
}

}  // namespace

extern "C" bool walk_trees(Size threads, const Node* nodes, const int32_t* roots, Size trees, const float* x, Size rows,
                           Size width, uint8_t* leaves) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Size first = 0; first < rows; first += kRowsInABlock)
    for (Size tree = 0; tree < trees; ++tree)
      walk_block(nodes, roots[tree], x + first * width, width, std::min(kRowsInABlock, rows - first),
                       leaves + first * trees + tree, trees);
  return true;
}

// `sums` is [rows, bags, line].
extern "C" bool sum_leaves(Size threads, const uint8_t* leaves, Size rows, const int32_t* firsts, Size bags,
                           Size per_bag, const float* values, Size line, float* sums) {
  const auto add = line == 1 ? add_up<1> : line == 2 ? add_up<2> : add_up<0>;
#pragma omp parallel for num_threads(threads)
  for (Size bag = 0; bag < rows * bags; ++bag)
    add(leaves + bag * per_bag, firsts + bag % bags * per_bag, per_bag, values, line, sums + bag * line);
  return true;
}

// Adds each row's `gradient`, which is [rows, bags, line], to `sums` at the leaves that it has reached.
extern "C" bool sum_by_leaf(Size threads, const uint8_t* leaves, Size rows, const int32_t* firsts, Size bags,
                            Size per_bag, const float* gradient, Size line, float* sums) {
  const auto add = line == 1 ? hand_out<1> : line == 2 ? hand_out<2> : hand_out<0>;
  const Size trees = bags * per_bag, blocks = (per_bag + kTreesInABlock - 1) / kTreesInABlock;
#pragma omp parallel num_threads(threads)
  for (Size first_row = 0; first_row < rows; first_row += kRowsInABlock)
    // A static schedule gives a block to the same thread each time, so no thread waits for another.
#pragma omp for schedule(static) nowait
    for (Size block = 0; block < bags * blocks; ++block) {
      const Size bag = block / blocks, first = block % blocks * kTreesInABlock, tree = bag * per_bag + first;
      for (Size row = first_row; row < std::min(rows, first_row + kRowsInABlock); ++row)
        add(leaves + row * trees + tree, firsts + tree, std::min(kTreesInABlock, per_bag - first),
          gradient + (row * bags + bag) * line, line, sums);
    }
  return true;
}
