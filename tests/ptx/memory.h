// Global and shared memory, with the checks for stray accesses and for races.
//
// An epoch is the time between two barriers of one program. Each element remembers the epoch and
// the warps of its last write and read. Two accesses race if one writes and they come from different
// warps in one epoch, or from different programs. So a race shows in whichever order they ran.
#pragma once

#include <sys/mman.h>

#include <cstring>
#include <memory>

#include "state.h"

constexpr u32 SHARED_BASE = 1024;  // so that address 0 is out of bounds

// The last accesses to one element of a tensor, or to one byte of shared memory.
struct Cell {
  u32 written, read;     // epochs
  u32 writers, readers;  // warps, as bits
  u32 write_pc : 31, atomic : 1, read_pc : 31, read_by_earlier_program : 1;
};

// An address that has been checked.
struct Place {
  u8* data;
  u8* undefined;  // a flag for each byte; only in shared memory
  Span* span;     // only in global memory
  Cell* cells;
  u32 shift;  // log2 of the bytes that one cell covers
  u64 address;
};

struct Memory : State {
  std::vector<u8> shared, shared_undefined;
  std::vector<Cell> shared_cells;
  std::vector<std::shared_ptr<Cell[]>> cells;  // of each span
  std::vector<std::vector<bool>> touched;      // each span's sectors
  i64 distinct_sectors = 0;
  u32 epoch = 0, first_epoch = 0;  // the second is that of the program in hand

  explicit Memory(Job& job)
      : State(job),
        shared(job.shared_bytes),
        shared_undefined(job.shared_bytes),
        shared_cells(job.shared_bytes) {
    for (i64 i = 0; i < job.n_spans; i++) {
      Span& span = job.spans[i];
      size_t size = ((span.size >> span.log2_element) + 1) * sizeof(Cell);
      int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;  // only touched pages cost
      cells.emplace_back((Cell*)mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0),
                         [size](Cell* start) { munmap(start, size); });
      touched.emplace_back(span.size / 32 + 2);
    }
  }

  void begin_program() {
    for (size_t i = 0; i < shared.size(); i++) shared[i] = POISON >> i % 8 * 8;
    std::fill(shared_undefined.begin(), shared_undefined.end(), 1);
    first_epoch = epoch + 1;
  }

  Place locate(bool is_shared, u64 address, u64 size, u64 alignment) {
    if (is_shared) address = u32(address);
    if (address & (alignment - 1)) fail(MISALIGNED, address);
    if (is_shared) {
      u64 at = address - SHARED_BASE;
      if (at >= shared.size() || at + size > shared.size()) fail(BOUNDS, address);
      return {&shared[at], &shared_undefined[at], nullptr, &shared_cells[at], 0, address};
    }
    u64 index = (address >> 40) - 1;
    if (index >= u64(job.n_spans)) fail(BOUNDS, address);
    Span& span = job.spans[index];
    u64 at = address - span.address;
    if (at >= span.size || at + size > span.size) fail(BOUNDS, address);
    auto seen = touched[index][(address >> 5) - (span.address >> 5)];
    distinct_sectors += !seen;
    seen = true;
    u32 shift = span.log2_element;
    return {span.data + at, nullptr, &span, &cells[index][at >> shift], shift, address};
  }

  // Notes a race, unless a barrier or a launch lies between that access and this one.
  void order_after(const Place& place, u32 then, u32 others, i64 other_pc) {
    if (then == epoch && others) note(WARP_RACE, place.address, other_pc);
    if (then && then < first_epoch && !place.undefined) note(PROGRAM_RACE, place.address, other_pc);
  }

  // Returns whether any byte is undefined.
  bool read(const Place& place, u32 from, u32 size) {
    for (u32 i = from >> place.shift; i <= (from + size - 1) >> place.shift; i++) {
      Cell& cell = place.cells[i];
      bool foreign = cell.atomic ? cell.writers != warp_bit : !(cell.writers & warp_bit);
      order_after(place, cell.written, foreign, cell.write_pc);
      if (cell.read && cell.read < first_epoch) cell.read_by_earlier_program = true;
      cell.readers = (cell.read == epoch ? cell.readers : 0) | warp_bit;
      cell.read = epoch, cell.read_pc = pc;
    }
    if (place.span) place.span->loaded += size;
    return place.undefined && memchr(place.undefined + from, 1, size);
  }

  // A store of the value that is already there races with nothing.
  void write(const Place& place, u32 from, u32 size, const void* value, bool undefined,
             bool atomic = false) {
    bool same = !atomic && !memcmp(place.data + from, value, size);
    for (u32 i = from >> place.shift; i <= (from + size - 1) >> place.shift; i++) {
      Cell& cell = place.cells[i];
      if (same) {
        cell.writers |= warp_bit;
        continue;
      }
      bool together = atomic && cell.atomic;
      if (!together) order_after(place, cell.written, cell.writers & ~warp_bit, cell.write_pc);
      order_after(place, cell.read, cell.readers & ~warp_bit, cell.read_pc);
      if (cell.read_by_earlier_program) order_after(place, 1, 0, cell.read_pc);
      cell.writers = (together && cell.written == epoch ? cell.writers : 0) | warp_bit;
      if (!together || !cell.written || cell.written >= first_epoch) cell.written = epoch;
      cell.write_pc = pc, cell.atomic = atomic;
    }
    memcpy(place.data + from, value, size);
    if (place.undefined) memset(place.undefined + from, undefined, size);
  }

  void count_traffic(u32 mask, const u64* addresses, i64 offset, i64 size) {
    u64 sectors[32];
    int count = 0;
    each_lane(mask, [&](int l) {
      u64 sector = (addresses[l] + offset) >> 5;
      if (std::find(sectors, sectors + count, sector) == sectors + count) sectors[count++] = sector;
    });
    job.tallies[pc].bytes += size * std::popcount(mask), job.tallies[pc].sectors += count;
  }

  // Of the lanes that store to one address, the first wins, or in reverse order the last.
  u32 winners(u32 mask) {
    u32 chosen = 0;
    while (mask) {
      int l = job.warp_order == REVERSE ? std::bit_width(mask) - 1 : std::countr_zero(mask);
      u32 rivals = 0;
      for (int other = 0; other < 32; other++) rivals |= u32(in(0)[other] == in(0)[l]) << other;
      chosen |= 1u << l;
      mask &= ~rivals;
    }
    return chosen;
  }

  // A load, a store or an atomic. The first input is the address.
  void access(const Instruction& op, u32 mask) {
    require_defined(unknown(0) & mask);
    int count = op.kind == LOAD ? op.n_outputs : op.kind == STORE ? op.n_inputs - 1 : 1;
    if (!op.shared) count_traffic(mask, in(0), op.offset, count * op.size);
    each_lane(op.kind == STORE ? winners(mask) : mask, [&](int l) {
      Place place = locate(op.shared, in(0)[l] + op.offset, count * op.size, count * op.size);
      for (int i = 0; i < count; i++) {
        u64 value = 0;
        memcpy(&value, place.data + i * op.size, op.size);
        if (op.kind == LOAD) {
          int unused = op.mode ? 64 - 8 * op.size : 0;  // extends the sign
          out(i)[l] = i64(value << unused) >> unused;
          define(i, 1u << l, read(place, i * op.size, op.size) ? ALL : 0);
          continue;
        }
        bool undefined = unknown(i + 1) >> l & 1;
        require_defined(undefined && !op.shared);
        if (op.kind == STORE) {
          write(place, i * op.size, op.size, &in(i + 1)[l], undefined);
          continue;
        }
        Register old{{value}}, given{{in(1)[l]}}, result;
        op.function(result.lane, old.lane, given.lane, nullptr, nullptr, 0);
        write(place, 0, op.size, result.lane, undefined, true);
        if (op.n_outputs) out(0)[l] = value, define(0, 1u << l, 0);
      }
    });
  }

  // The target is undefined from now until the copy is waited for.
  void copy(const Instruction& op, u32 mask) {
    require_defined((unknown(0) | unknown(2)) & mask);
    u32 reading = 0;
    each_lane(mask, [&](int l) {
      Pending pending{pc, u32(in(0)[l] + op.offset), u32(op.size), {}};
      if (u32 size = in(2)[l]) {
        require_defined(unknown(1) >> l & 1);
        if (size > op.size) fail(BOUNDS, in(1)[l] + op.mode);
        Place source = locate(false, in(1)[l] + op.mode, size, op.size);
        read(source, 0, size), memcpy(pending.data, source.data, size), reading |= 1u << l;
      }
      const u64 poison[] = {POISON, POISON};
      Place target = locate(true, pending.address, op.size, op.size);
      if (memcmp(target.data, pending.data, op.size)) write(target, 0, op.size, poison, true);
      warp->groups[0].back().push_back(pending);
    });
    count_traffic(reading, in(1), op.mode, op.size);
  }

  // Lands the oldest groups of copies, or ends those of wgmma's reads.
  void wait(const Instruction& op) {
    auto& groups = warp->groups[op.mode];
    i64 here = pc;
    for (; i64(groups.size()) > op.size + 1; groups.pop_front())
      for (Pending& pending : groups.front()) {
        Place place = locate(true, pending.address, pending.size, 1);
        pc = pending.pc;
        if (op.mode) read(place, 0, pending.size);  // wgmma may read as late as this
        else write(place, 0, pending.size, pending.data, false);
      }
    pc = here;
  }

  // Moves 8 x 8 matrices of halves between registers and shared memory. Lanes give the rows.
  void move_matrices(const Instruction& op) {
    require_defined(unknown(0));
    Register addresses = warp->registers[inputs[0]];
    bool loads = op.kind == LOAD_MATRIX;
    for (int m = 0; m < (loads ? op.n_outputs : op.n_inputs - 1); m++) {
      u64 values[32] = {};
      u32 undefined = 0;
      for (int row = 0; row < 8; row++) {
        Place place = locate(true, addresses.lane[8 * m + row] + op.offset, 16, 16);
        for (int column = 0; column < 8; column++) {
          int element = op.mode ? 8 * column + row : 8 * row + column;
          int l = element / 2, shift = element % 2 * 16;
          u16 half;
          if (loads) {
            memcpy(&half, place.data + 2 * column, 2);
            values[l] |= u64(half) << shift, undefined |= u32(read(place, 2 * column, 2)) << l;
          } else {
            half = in(m + 1)[l] >> shift;
            write(place, 2 * column, 2, &half, unknown(m + 1) >> l & 1);
          }
        }
      }
      if (loads) assign(m, ALL, values, undefined);
    }
  }
};
