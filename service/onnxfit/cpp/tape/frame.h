// How a kernel finds its operands. `runtime/tape/assembly.py` writes what is read here.
//
// These sources include no standard header, as parsing those would take longer than compiling all else.

#pragma once

using Word = __INTPTR_TYPE__;  // an address or a size
using Index = __INT64_TYPE__;
using Failure = const char*;  // null, or why a kernel failed

// What the instructions of a step share.
struct Frame {
  char* const* slots;  // the address of each buffer, by its number
  bool (*call_back)(Word number);
  Word threads;
  // A fused loop runs its instructions on one block of elements after another, and has registers for its temporaries.
  Word start = 0, block = __INTPTR_MAX__;
  char* registers = nullptr;

  // How many of an instruction's elements lie in this block.
  Word count(Word all) const { return all - start < block ? all - start : block; }
};

struct Operand {
  static constexpr Word kRegisters = -1, kScalar = -1;
  Word slot;    // or kRegisters
  Word offset;  // in bytes
  Word step;    // the bytes from one element to the next if it moves along with the blocks, or else 0 or kScalar

  template <class T>
  T* at(const Frame& frame) const {
    char* base = slot == kRegisters ? frame.registers : frame.slots[slot];
    return reinterpret_cast<T*>(base + offset + (step > 0 ? step * frame.start : 0));
  }
};

// An instruction is its kernel's address, its length in words, its operands with the result first, and some sizes.
using Kernel = Failure (*)(const Operand*, const Frame&);

inline const Word* sizes_after(const Operand* operands, int count) {
  return reinterpret_cast<const Word*>(operands + count);
}

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define KERNEL(name) EXPORTED Failure name(const Operand* operands, const Frame& frame)
#define INLINE inline __attribute__((always_inline))
