// Plays a tape: a list of instructions, each of which calls one of the kernels that are included here.

#include "copies.h"
#include "elementwise.h"
#include "products.h"
#include "reductions.h"
#include "rows.h"

// While it lives, numbers below 1e-38 count as 0. An optimizer's state decays to such numbers wherever a gradient is 0,
// and some processors take a hundred times as long over them.
struct Denormals {
#if defined(__SSE2__)
  static constexpr unsigned kFlushBits = 0x8040;
  const unsigned before = __builtin_ia32_stmxcsr();

  explicit Denormals(bool flush) { __builtin_ia32_ldmxcsr(flush ? before | kFlushBits : before & ~kFlushBits); }
  ~Denormals() { __builtin_ia32_ldmxcsr(before); }
#else
  explicit Denormals(bool) {}
#endif
};

constexpr Failure kPythonFailed = "Python has raised an exception";

static Failure play(const Word* code, Word length, const Frame& frame) {
  for (const Word* end = code + length; code < end; code += code[1]) {
    const auto* operands = reinterpret_cast<const Operand*>(code + 2);
    if (const Failure failure = reinterpret_cast<Kernel>(code[0])(operands, frame)) return failure;
  }
  return nullptr;
}

// Runs instructions on one block of elements after another, so that their temporaries stay in the fastest cache.
// None of them can fail. Sizes: the elements, those in a block, the registers' bytes and the instructions' words, which
// follow.
KERNEL(fused_loop) {
  constexpr Word kWorthThreads = 1 << 16;
  const Word* sizes = sizes_after(operands, 0);
  const Word count = sizes[0], block = sizes[1];
  const Word parts = count < kWorthThreads ? 1 : frame.threads;
  const Word blocks = (count + block - 1) / block;
  const auto play_part = [&](Word part) {
    Frame inner = frame;
    inner.block = block;
    inner.registers = static_cast<char*>(__builtin_alloca_with_align(sizes[2] + 1, 8 * 64));
    for (Word number = blocks * part / parts; number < blocks * (part + 1) / parts; ++number) {
      inner.start = number * block;
      play(sizes + 4, sizes[3], inner);
    }
  };
  if (parts == 1) {
    play_part(0);
    return nullptr;
  }
#pragma omp parallel for num_threads(parts)
  for (Word part = 0; part < parts; ++part) {
    const Denormals flushed(true);
    play_part(part);
  }
  return nullptr;
}

// Has Python do what no kernel here does. Sizes: the number that it is given.
KERNEL(call_python) {
  const Denormals kept(false);
  return frame.call_back(*sizes_after(operands, 0)) ? nullptr : kPythonFailed;
}

// An argument that gets other rows of a column for each step.
struct Column {
  char* batch;
  const char* rows;
  Word stride, bytes;  // between the rows, and of the part of each that is taken
};

// An argument, and an array with its content for each step.
struct Series {
  char* argument;
  Word bytes;
  char* all;
};

// The fields are words, which `runtime/tape/player.py` fills in this order.
struct Run {
  const Word* code;
  Word length;
  char* const* slots;
  bool (*call_back)(Word);
  Word announces;  // whether to call back before each step, with -1 for the first, -2 for the second, and so on
  Word threads, steps, batch_size;
  const Index* places;  // [steps, batch_size]
  const Column* columns;
  Word column_count;
  Series settings, results;
};

EXPORTED Failure play_steps(const Run& run) {
  const Denormals flushed(true);
  const Frame frame{run.slots, run.call_back, run.threads};
  for (Word step = 0; step < run.steps; ++step) {
    if (run.announces && !run.call_back(-1 - step)) return kPythonFailed;
    for (const Column* column = run.columns; column < run.columns + run.column_count; ++column)
      gather(column->batch, column->rows, column->stride, column->bytes, run.places + step * run.batch_size, run.batch_size);
    __builtin_memcpy(run.settings.argument, run.settings.all + step * run.settings.bytes, run.settings.bytes);
    if (const Failure failure = play(run.code, run.length, frame)) return failure;
    __builtin_memcpy(run.results.all + step * run.results.bytes, run.results.argument, run.results.bytes);
  }
  return nullptr;
}
