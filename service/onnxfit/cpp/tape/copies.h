// Kernels that move elements between a contiguous operand and one with any strides, and convert their type.

#pragma once

#include "vectors.h"

// Copies `count` elements. The strides are in elements.
using RowCopy = void (*)(char* to, Word to_stride, const char* from, Word from_stride, Word count);

template <class To, class From>
void convert_row(char* to, Word to_stride, const char* from, Word from_stride, Word count) {
  auto* result = reinterpret_cast<To*>(to);
  const auto* source = reinterpret_cast<const From*>(from);
  for (Word i = 0; i < count; ++i) result[i * to_stride] = To(source[i * from_stride]);
}

// Pixels and masks are the large operands that change their type. The compiler vectorises a loop of a fixed length.
using Byte = unsigned char;
inline void bytes_to_floats(char* to, Word to_stride, const char* from, Word from_stride, Word count) {
  constexpr Word kGroup = 64;
  for (; to_stride == 1 && from_stride == 1 && count >= kGroup; count -= kGroup) {
    Byte bytes[kGroup];
    __builtin_memcpy(bytes, from, kGroup);
    for (Word i = 0; i < kGroup; ++i) reinterpret_cast<float*>(to)[i] = bytes[i];
    to += kGroup * sizeof(float);
    from += kGroup;
  }
  convert_row<float, Byte>(to, to_stride, from, from_stride, count);
}

// Between equal types only the size matters, and whole vectors can move.
template <class T>
void move_row(char* to, Word to_stride, const char* from, Word from_stride, Word count) {
  if (to_stride != 1 || from_stride > 1) return convert_row<T, T>(to, to_stride, from, from_stride, count);
  T* result = reinterpret_cast<T*>(to);
  const T* source = reinterpret_cast<const T*>(from);
  const Vector<T> first = splat(*source);
  Word i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) store(result + i, from_stride ? load(source + i) : first);
  if (i < count) store_first(result + i, count - i, from_stride ? load_first(source + i, count - i) : first);
}

// The types are numbered as in `STORED_TYPES` of runtime/tape/instructions.py.
constexpr Word kFloat = 0;
constexpr Word kTypeBytes[] = {4, 8, 8, 4, 1, 1};
template <class To>
constexpr RowCopy kConversionsTo[] = {convert_row<To, float>, convert_row<To, double>, convert_row<To, Index>,
                                      convert_row<To, int>,   convert_row<To, Byte>,   convert_row<To, Byte>};
constexpr const RowCopy* kConversions[] = {kConversionsTo<float>, kConversionsTo<double>, kConversionsTo<Index>,
                                           kConversionsTo<int>,   kConversionsTo<Byte>,   kConversionsTo<bool>};

inline RowCopy row_copy(Word to_type, Word from_type) {
  if (to_type == kFloat && kTypeBytes[from_type] == 1) return bytes_to_floats;
  if (to_type != from_type || kTypeBytes[to_type] == 1) return kConversions[to_type][from_type];
  return kTypeBytes[to_type] == 4 ? move_row<int> : move_row<Index>;
}

// Sizes: the number of elements, the two types, the number of axes, and each axis's length and stride, the last first.
inline Failure copy_strided(const Operand* operands, const Frame& frame, bool is_load) {
  struct Axis {
    Word length, stride;
  };
  const Word* sizes = sizes_after(operands, 2);
  const Word axis_count = sizes[3];
  const Axis* axes = reinterpret_cast<const Axis*>(sizes + 4);
  const RowCopy copy = row_copy(sizes[1], sizes[2]);
  char* contiguous = operands[!is_load].at<char>(frame);
  char* strided = operands[is_load].at<char>(frame);
  const Word contiguous_bytes = kTypeBytes[sizes[1 + !is_load]], strided_bytes = kTypeBytes[sizes[1 + is_load]];

  // Find the block's first element.
  Word position[64], offset = 0;  // torch has no more axes than that
  for (Word axis = 0, before = frame.start; axis < axis_count; ++axis) {
    position[axis] = before ? before % axes[axis].length : 0;
    before = before ? before / axes[axis].length : 0;
    offset += position[axis] * axes[axis].stride;
  }

  for (Word left = frame.count(sizes[0]); left;) {
    const Word rest_of_row = axes[0].length - position[0], count = rest_of_row < left ? rest_of_row : left;
    char* row = strided + offset * strided_bytes;
    if (is_load) copy(contiguous, 1, row, axes[0].stride, count);
    else copy(row, axes[0].stride, contiguous, 1, count);
    contiguous += count * contiguous_bytes;
    left -= count;

    // Go on to the next row.
    offset -= position[0] * axes[0].stride;
    position[0] = 0;
    for (Word axis = 1; axis < axis_count; ++axis) {
      offset += axes[axis].stride;
      if (++position[axis] < axes[axis].length) break;
      offset -= axes[axis].length * axes[axis].stride;
      position[axis] = 0;
    }
  }
  return nullptr;
}

KERNEL(load_strided) { return copy_strided(operands, frame, true); }
KERNEL(store_strided) { return copy_strided(operands, frame, false); }

// Both operands are contiguous. Sizes: as above.
KERNEL(convert) {
  const Word* sizes = sizes_after(operands, 2);
  row_copy(sizes[1], sizes[2])(operands[0].at<char>(frame), 1, operands[1].at<char>(frame), 1, frame.count(sizes[0]));
  return nullptr;
}
