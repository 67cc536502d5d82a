// Runs one launch. Programs run one after another, and each warp from one barrier to the next.
#include <numeric>
#include <random>

#include "tensor_cores.h"

namespace {

struct Machine : TensorCores {
  std::vector<Warp> warps;
  std::mt19937_64 random;
  i64 steps = 0;  // of the program in hand

  explicit Machine(Job& job) : TensorCores(job), warps(job.n_warps), random(job.seed) {
    static thread_local std::vector<Register> file;  // kept, since it can take megabytes
    file.resize(std::max<size_t>(file.size(), job.n_warps * job.n_registers));
    for (i64 w = 0; w < job.n_warps; w++) {
      Register* own = warps[w].registers = &file[w * job.n_registers];
      for (i64 r = 0; r < job.n_registers; r++)
        std::fill_n(own[r].lane, 32, r < job.n_constants ? job.constants[r] : POISON);
      std::iota(own[0].lane, own[0].lane + 32, 32 * w);  // %tid.x
      std::iota(own[1].lane, own[1].lane + 32, 0);       // %laneid
    }
  }

  // Returns the lanes in which a predicate is true.
  u32 truths(const u64* values) {
    u32 mask = 0;
    for (int l = 0; l < 32; l++) mask |= u32(values[l] & 1) << l;
    return mask;
  }

  void compute(const Instruction& op, u32 mask) {
    u32 undefined = 0;
    for (int i = 0; i < op.n_inputs; i++) undefined |= unknown(i);
    if (undefined && op.kind == SELECT) {
      u32 first = truths(in(2));
      undefined = unknown(2) | (unknown(0) & first) | (unknown(1) & ~first);
    } else if (undefined && op.kind == AND) {
      undefined &= (unknown(0) | truths(in(0))) & (unknown(1) | truths(in(1)));
    }
    Register result;
    op.function(mask == ALL ? out(0) : result.lane, in(0), in(1), in(2), in(3), job.noise);
    if (mask == ALL) define(0, ALL, undefined);
    else assign(0, mask, result.lane, undefined);
  }

  // A shuffle, a vote or a reduction. The last input names the lanes that take part.
  void exchange(const Instruction& op, u32 mask) {
    each_lane(mask, [&](int l) { if (u32(in(op.n_inputs - 1)[l]) != mask) fail(DIVERGENT); });
    Register result;
    u32 undefined = unknown(0) & mask ? ALL : 0;
    if (op.kind == SHUFFLE) {
      undefined = unknown(1);
      each_lane(mask, [&](int l) {
        int b = in(1)[l] & 31, segment = in(2)[l] >> 8 & 31, base = l & segment;
        int bound = base | (in(2)[l] & 31 & ~segment);
        int from = (int[]){l - b, l + b, l ^ b, base | (b & ~segment)}[op.mode];
        if (op.mode ? from > bound : from < bound) from = l;
        result.lane[l] = in(0)[from], undefined |= ((unknown(0) | ~mask) >> from & 1) << l;
      });
    } else if (op.kind == VOTE) {
      u32 votes = truths(in(0)) & mask;
      std::fill_n(result.lane, 32, (u32[]){votes, votes != 0, votes == mask}[op.mode]);
    } else {
      require_whole_warp(mask);
      Register other;
      result = warp->registers[inputs[0]];
      for (int gap = 1; gap < 32; gap *= 2) {
        for (int l = 0; l < 32; l++) other.lane[l] = result.lane[l ^ gap];
        op.function(result.lane, result.lane, other.lane, nullptr, nullptr, 0);
      }
    }
    assign(0, mask, result.lane, undefined);
  }

  // Lanes that part at a branch meet again where all its paths do.
  void branch(const Instruction& op, u32 taken) {
    Path& top = warp->paths.back();
    u32 rest = top.mask & warp->live & ~taken;
    if (!taken) return;
    top.pc = rest ? op.mode : op.offset;
    if (!rest) return;
    warp->paths.push_back({op.offset, op.mode, taken});
    warp->paths.push_back({pc + 1, op.mode, rest});
  }

  void execute(const Instruction& op, u32 mask) {
    switch (op.kind) {
      case NOTHING: return;
      case LANES: case SELECT: case AND: return compute(op, mask);
      case BRANCH: return branch(op, mask);
      case EXIT: warp->live &= ~mask; return;
      case LOAD: case STORE: case ATOMIC: return access(op, mask);
      case SHUFFLE: case REDUX: case VOTE: return exchange(op, mask);
      case COPY: return copy(op, mask);
    }
    require_whole_warp(mask);
    switch (op.kind) {
      case BARRIER: warp->barrier = pc; return;
      case LOAD_MATRIX: case STORE_MATRIX: return move_matrices(op);
      case MMA: return mma(op);
      case WGMMA: return wgmma(op);
      case COMMIT: warp->groups[op.mode].emplace_back(); return;
      case WAIT: return wait(op);
    }
  }

  void run_to_barrier(i64 w) {
    warp = &warps[w];
    warp_bit = 1u << w;
    for (warp->barrier = -1; !warp->paths.empty() && warp->barrier < 0;) {
      Path& top = warp->paths.back();
      u32 mask = top.mask & warp->live;
      if (!mask || top.pc == top.join) {
        warp->paths.pop_back();
        continue;
      }
      const Instruction& op = job.code[pc = top.pc++];
      outputs = job.operands + op.first;
      inputs = outputs + op.n_outputs;
      job.tallies[pc].runs++;
      if (++steps > job.budget) fail(ENDLESS);
      if (op.guard >= 0) {
        require_defined(warp->undefined[op.guard] & mask);
        mask &= truths(warp->registers[op.guard].lane) ^ (op.negate ? ALL : 0);
      }
      if (mask) execute(op, mask);
    }
  }

  std::vector<i64> ordered(i64 count, i64 order) {
    std::vector<i64> all(count);
    std::iota(all.begin(), all.end(), 0);
    if (order == REVERSE) std::reverse(all.begin(), all.end());
    if (order == SHUFFLED) std::shuffle(all.begin(), all.end(), random);
    return all;
  }

  void run_program(i64 number) {
    program = number;
    steps = 0;
    begin_program();
    const i64* grid = job.grid;
    i64 place[] = {program % grid[0], program / grid[0] % grid[1], program / grid[0] / grid[1]};
    for (Warp& w : warps) {
      for (int axis = 0; axis < 3; axis++) std::fill_n(w.registers[2 + axis].lane, 32, place[axis]);
      w.undefined.assign(job.n_registers, ALL);
      std::fill_n(w.undefined.begin(), job.n_constants, 0);
      w.paths = {{0, -1, ALL}};
      w.live = ALL;
      for (auto& groups : w.groups) groups.assign(1, {});
    }
    do {
      epoch++;
      for (i64 w : ordered(job.n_warps, job.warp_order)) run_to_barrier(w);
      for (Warp& w : warps) {
        if (w.barrier == warps[0].barrier) continue;
        pc = std::max(w.barrier, warps[0].barrier);
        fail(DIVERGENT);
      }
    } while (warps[0].barrier >= 0);
  }
};

}  // namespace

// Returns how many distinct sectors of global memory were touched. Faults are left in the tallies.
extern "C" i64 run(Job* job) {
  Machine machine(*job);
  i64 count = job->grid[0] * job->grid[1] * job->grid[2];
  try {
    for (i64 program : machine.ordered(count, job->program_order)) machine.run_program(program);
  } catch (Stop) {
  }
  return machine.distinct_sectors;
}
