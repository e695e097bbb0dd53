// Kernels that read and write rows of a table at given indices.

#pragma once

#include "vectors.h"

INLINE void copy_bytes(char* to, const char* from, Word bytes) {
  if (bytes == 4) __builtin_memcpy(to, from, 4);  // a known size needs no call
  else if (bytes == 8) __builtin_memcpy(to, from, 8);
  else __builtin_memcpy(to, from, bytes);
}

// Copy the first `bytes` of some rows that lie `stride` bytes apart. The indices must be within the table.
inline void gather(char* to, const char* table, Word stride, Word bytes, const Index* indices, Word count) {
  // About a page's worth of rows is on its way at any time. Finding a row's page takes longer yet, and starts earlier.
  constexpr Word kPage = 4096, kFarthest = 12;
  const Word ahead = bytes > kPage ? 1 : bytes * kFarthest > kPage ? kPage / bytes : kFarthest;
  for (Word i = 0; i < count; ++i) {
    if (i + kFarthest < count) {
      __builtin_prefetch(table + indices[i + kFarthest] * stride);
      __builtin_prefetch(table + indices[i + kFarthest] * stride + bytes - 1);
    }
    if (i + ahead < count)
      for (Word line = 64; line < bytes && line < kPage; line += 64)
        __builtin_prefetch(table + indices[i + ahead] * stride + line);
    copy_bytes(to + i * bytes, table + indices[i] * stride, bytes);
  }
}

// Calls `work` for each of several tables that follow each other in memory, with its own rows and indices.
// Sizes: the number of tables, the rows of each, the indices for each, a row's bytes, and the stride between the
// tables' indices, which is 0 if they share them.
template <class Work>
INLINE Failure each_table(char* table, char* rows, const Operand* operands, const Frame& frame, Work work) {
  const Index* indices = operands[2].at<Index>(frame);
  const Word* sizes = sizes_after(operands, 3);
  const Word tables = sizes[0], length = sizes[1], count = sizes[2], bytes = sizes[3];
  for (Word number = 0; number < tables; ++number) {
    for (Word i = 0; i < count; ++i)
      if (indices[i] < 0 || indices[i] >= length) return "an index is out of bounds";
    work(table, rows, indices, count, bytes);
    table += length * bytes;
    rows += count * bytes;
    indices += sizes[4];
  }
  return nullptr;
}

// Operands: the rows, the table and the indices.
KERNEL(take_rows) {
  const auto take = [](char* table, char* rows, const Index* indices, Word count, Word bytes) {
    gather(rows, table, bytes, bytes, indices, count);
  };
  return each_table(operands[1].at<char>(frame), operands[0].at<char>(frame), operands, frame, take);
}

// Operands, here and below: the table, the rows and the indices.
KERNEL(write_rows) {
  const auto write = [](char* table, char* rows, const Index* indices, Word count, Word bytes) {
    for (Word i = 0; i < count; ++i) copy_bytes(table + indices[i] * bytes, rows + i * bytes, bytes);
  };
  return each_table(operands[0].at<char>(frame), operands[1].at<char>(frame), operands, frame, write);
}

template <class T>
Failure add_rows(const Operand* operands, const Frame& frame) {
  const auto add = [](char* table, char* rows, const Index* indices, Word count, Word bytes) {
    const Word width = bytes / sizeof(T);
    for (Word i = 0; i < count; ++i) {
      T* sum = reinterpret_cast<T*>(table) + indices[i] * width;
      const T* row = reinterpret_cast<T*>(rows) + i * width;
      Word j = 0;
      for (; j + kLanes<T> <= width; j += kLanes<T>) store(sum + j, load(sum + j) + load(row + j));
      for (; j < width; ++j) sum[j] += row[j];
    }
  };
  return each_table(operands[0].at<char>(frame), operands[1].at<char>(frame), operands, frame, add);
}

KERNEL(add_rows_float32) { return add_rows<float>(operands, frame); }
KERNEL(add_rows_float64) { return add_rows<double>(operands, frame); }

// Gives each index the place where it first occurs. Operands: the places, the indices, and space for a hash table.
// Sizes: the number of indices, and the number of bits in a hash.
KERNEL(first_places) {
  Index* places = operands[0].at<Index>(frame);
  const Index* indices = operands[1].at<Index>(frame);
  Index* firsts = operands[2].at<Index>(frame);
  const Word* sizes = sizes_after(operands, 3);
  const Word count = sizes[0], bits = sizes[1], entries = Word(1) << bits;
  __builtin_memset(firsts, -1, entries * sizeof(Index));
  for (Word i = 0; i < count; ++i) {
    Word entry = static_cast<__UINT64_TYPE__>(indices[i]) * 0x9E3779B97F4A7C15u >> (64 - bits);
    while (firsts[entry] >= 0 && indices[firsts[entry]] != indices[i]) entry = (entry + 1) & (entries - 1);
    if (firsts[entry] < 0) firsts[entry] = i;
    places[i] = firsts[entry];
  }
  return nullptr;
}
