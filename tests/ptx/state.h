// What Python hands to the machine, and the registers and control state of its warps.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <deque>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

// Computes 32 lanes of the result from those of up to four inputs; see arithmetic.py.
using LaneFunction = void (*)(u64* result, u64* a, u64* b, u64* c, u64* e, int noise);

// decode.py and launch.py lay these enums and structs out in the same order.

enum Kind {
  LANES,         // arithmetic, by `function`
  SELECT,        // as LANES, but only the chosen input must be defined
  AND,           // as LANES, but a false input makes the other one irrelevant
  NOTHING,
  BRANCH,        // offset: the target; mode: where lanes that part here meet again
  EXIT,
  BARRIER,
  LOAD,          // size: an element's bytes; offset: added to the address; mode: extend the sign
  STORE,         // as LOAD
  ATOMIC,        // as LOAD, with the operation as `function`
  SHUFFLE,       // mode: up, down, butterfly or by index
  REDUX,         // reduces the warp by `function`
  VOTE,          // mode: ballot, any or all
  LOAD_MATRIX,   // mode: transposed
  STORE_MATRIX,  // as LOAD_MATRIX
  MMA,           // mode: bfloat16
  WGMMA,         // size: the registers of A; mode: bits for bfloat16, A transposed, B transposed
  COPY,          // size: the bytes; offset: of the target; mode: the offset of the source
  COMMIT,        // mode: 0 for copies, 1 for wgmma
  WAIT,          // as COMMIT; size: the groups that may stay pending
};
enum Fault { NONE, BOUNDS, MISALIGNED, UNDEFINED, DIVERGENT, ENDLESS, WARP_RACE, PROGRAM_RACE };
enum Order { FORWARD, REVERSE, SHUFFLED };

struct Instruction {
  i64 kind;
  i64 guard, negate;               // the predicate's register, or -1
  i64 n_outputs, n_inputs, first;  // its registers start at operands[first]
  i64 shared, size, offset, mode;
  LaneFunction function;
};

// The counts of one instruction, and the gravest fault that it met.
struct Tally {
  i64 runs, bytes, sectors, fault, program, address, other_pc;
};

// A tensor's memory: where the kernel sees it, where it is, and how much of it was read.
struct Span {
  u64 address;
  u8* data;
  u64 size, log2_element, loaded;
};

struct Job {
  Instruction* code;
  int* operands;
  Tally* tallies;
  Span* spans;
  u64* constants;  // the values of the first registers
  i64 n_spans, n_constants, n_registers, n_warps, shared_bytes, grid[3];
  i64 warp_order, program_order, seed, noise, truncate, budget;
};

constexpr u32 ALL = ~0u;                    // as a mask of lanes
constexpr u64 POISON = 0x7ff7dead7ff77ff7;  // a NaN as any float, and huge as any integer

struct alignas(32) Register {
  u64 lane[32];
};

// Lanes that run together from `pc` until they reach `join`.
struct Path {
  i64 pc, join;
  u32 mask;
};

// An asynchronous write to shared memory, or a read of it, that has not been waited for.
struct Pending {
  i64 pc;
  u32 address, size;
  u8 data[16];
};

struct Warp {
  Register* registers;
  std::vector<u32> undefined;  // for each register, the lanes that hold no defined value
  std::vector<Path> paths;     // the last one runs
  std::deque<std::vector<Pending>> groups[2];  // of copies and of wgmma; the last is still open
  u32 live;                                    // the lanes that have not exited
  i64 barrier;                                 // where it waits, or -1 once it has ended
};

struct Stop {};  // thrown to end a launch

template <class F>
void each_lane(u32 mask, F f) {
  for (; mask; mask &= mask - 1) f(std::countr_zero(mask));
}

// The instruction in hand: its warp, its registers, and the faults that it can raise.
struct State {
  Job& job;
  Warp* warp = nullptr;
  u32 warp_bit = 0;
  i64 program = 0, pc = 0;
  const int *outputs = nullptr, *inputs = nullptr;

  explicit State(Job& job) : job(job) {}

  void note(Fault fault, u64 address = 0, i64 other_pc = -1) {
    Tally& tally = job.tallies[pc];
    if (tally.fault && tally.fault <= fault) return;
    tally.fault = fault;
    tally.program = program;
    tally.address = address;
    tally.other_pc = other_pc;
  }
  [[noreturn]] void fail(Fault fault, u64 address = 0) {
    note(fault, address);
    throw Stop{};
  }
  void require_defined(u32 undefined) {
    if (undefined) fail(UNDEFINED);
  }
  void require_whole_warp(u32 mask) {
    if (mask != ALL) fail(DIVERGENT);
  }

  u64* in(int i) { return warp->registers[inputs[i]].lane; }
  u64* out(int i) { return warp->registers[outputs[i]].lane; }
  u32 unknown(int i) { return warp->undefined[inputs[i]]; }

  // Records which of the lanes in `mask` of an output are now undefined.
  void define(int i, u32 mask, u32 undefined) {
    u32& bits = warp->undefined[outputs[i]];
    bits = (bits & ~mask) | (undefined & mask);
  }
  void assign(int i, u32 mask, const u64* values, u32 undefined) {
    each_lane(mask, [&](int l) { out(i)[l] = values[l]; });
    define(i, mask, undefined);
  }
};
