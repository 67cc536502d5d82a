// Builds an approximate neighbour graph by NN-descent (Dong, Charikar and Li 2011). Rows that share
// a leaf of a random tree, or a neighbour, are compared, and each keeps the nearest so far.
//
// Distances here come from the codes alone. They depend on nothing but the pair, and a round's
// groups are fixed before it starts, so the lists do not depend on the order of the comparisons.
#include "bank.h"
#include "isa.h"
#include "smallest.h"

namespace ucl::UCL_ISA {
namespace {

using Codes = CoarseCodes;
using Word = Codes::Word;

// A link is twice a row's number, plus 1 while the link is new, which is until a round of descent
// has used it. An empty link is -1.
constexpr int32_t row_of(int32_t link) { return link >> 1; }

// Hashes `x` to 32 bits, which serve as a random number.
constexpr uint64_t mixed(uint64_t x) {
  x = (x ^ x >> 31) * 0x9e3779b97f4a7c15;
  return (x ^ x >> 29) * 0xbf58476d1ce4e5b9 >> 32;
}

// Holds what belongs to a row's code, and the lock on its list of links.
struct Coded {
  float square, step;
  bool lock;
};

// Locates the rows' codes in memory. They follow a bank of no rows, which holds the centre and
// gain.
struct Graph {
  Graph(int64_t count, int64_t features, void* memory) : frame(0, features, memory), count(count), memory((char*)memory) {}

  int64_t bytes() const { return codes_offset() + count * frame.width * sizeof(Word); }
  Coded* coded() const { return (Coded*)(memory + frame.bytes()); }
  Word* code(int64_t row) const { return (Word*)(memory + codes_offset()) + row * frame.width; }
  int64_t codes_offset() const { return frame.bytes() + round_up(count * sizeof(Coded), 64); }

  const Bank<Codes> frame;
  const int64_t count;
  char* const memory;
};

UCL_INLINE bool holds(const int32_t* links, int64_t width, int32_t row) {
  Ints found{};
  for (int64_t j = 0; j < width; j += kLanes) found |= load(links + j) >> 1 == row;
  return true_lanes(found);
}

// Compares the rows within groups of up to `most`, for one thread.
class Joiner {
 public:
  static constexpr int kVectors = 2, kColumns = kVectors * kLanes, kCount = kRegisters == 32 ? 8 : 4;

  Joiner(const DescentJob& job, int64_t most)
      : job_(job),
        graph_(job.bank.count, job.bank.rows.cols, job.bank.prepared),
        words_(graph_.frame.width),
        segments_(graph_.frame.segments),
        most_(round_up(most, kColumns)),
        codes_(most_ * words_),
        panels_(most_ / kLanes * words_),
        squares_(most_),
        steps_(most_),
        starts_(most_ * segments_),
        found_(kCount * most_) {
    fill<Word>(codes_, most_ * words_, 0), fill<Word>(starts_, most_ * segments_, 0);
  }

  // Compares the first `fresh` members with all, and updates their lists. The other members have
  // been compared with each other before.
  void join(const int32_t* members, int64_t count, int64_t fresh) {
    gather(members, count, true), make_panels(count);
    for (int64_t first = 0; first < count; first += kCount) {
      const int64_t columns = first < fresh ? count : fresh;
      for (int64_t column = 0; column < columns; column += kColumns) {
        Vec<Word> products[kCount * kVectors];
        multiply(column, first, products);
        for (int q = 0; q < kCount; ++q)
          for (int v = 0; v < kVectors; ++v) {
            const int64_t at = column + v * kLanes;
            const Floats steps = load(steps_ + at) * steps_[first + q], both = load(squares_ + at) + squares_[first + q];
            store(found_ + q * most_ + at, both - __builtin_convertvector(products[q * kVectors + v], Floats) * (2 * steps));
          }
      }
      for (int q = 0; q < kCount && first + q < count; ++q) offer(members[first + q], members, found_ + q * most_, columns);
    }
  }

  // Fills `sides` with the pivot that has the largest cosine with each member.
  void sort_out(const int32_t* pivots, int n_pivots, const int32_t* members, int64_t count, uint8_t* sides) {
    gather(pivots, n_pivots, false), make_panels(n_pivots);
    Floats scales[kVectors];
    for (int v = 0; v < kVectors; ++v) scales[v] = load(steps_ + v * kLanes) / sqrt(load(squares_ + v * kLanes));
    for (int64_t begin = 0; begin < count; begin += most_) {
      const int64_t size = min(most_, count - begin);
      gather(members + begin, size, false);
      for (int64_t first = 0; first < size; first += kCount) {
        Vec<Word> products[kCount * kVectors];
        multiply(0, first, products);
        for (int q = 0; q < kCount && first + q < size; ++q) {
          const auto along = [&](int v) {
            return max(__builtin_convertvector(products[q * kVectors + v], Floats) * scales[v], splat(float(-kInf)));
          };
          const Floats a = along(0), b = along(1);
          const float top = max_lanes(max(a, b));
          sides[begin + first + q] = uint8_t(__builtin_ctz(true_lanes(a == top) | true_lanes(b == top) << kLanes));
        }
      }
    }
  }

 private:
  UCL_INLINE void multiply(int64_t column, int64_t first, Vec<Word>* products) const {
    multiply_codes<Codes, kCount, kVectors, Word>(panels_ + column / kLanes * words_, codes_ + first * words_, words_,
                                                  starts_ + first * segments_, products);
  }

  void gather(const int32_t* members, int64_t count, bool with_lists) {
    const auto will_read = [&](int64_t i) {
      prefetch(graph_.code(members[i]), words_ * sizeof(Word));
      __builtin_prefetch(graph_.coded() + members[i]);
      if (!with_lists) return;
      __builtin_prefetch(job_.distances + (members[i] + int64_t(1)) * job_.width - 1);
      prefetch(job_.links + members[i] * job_.width, 4 * job_.width);
    };
    for (int64_t i = 0; i < min<int64_t>(6, count); ++i) will_read(i);
    for (int64_t i = 0; i < count; ++i) {
      if (i + 6 < count) will_read(i + 6);
      const Word* code = graph_.code(members[i]);
      for (int64_t j = 0; j < words_; j += kLanes) store(codes_ + i * words_ + j, load(code + j));
      const Coded& coded = graph_.coded()[members[i]];
      squares_[i] = coded.square, steps_[i] = coded.step;
      find_starts<Codes>(code, words_, starts_ + i * segments_);
    }
    for (int64_t i = count; i < round_up(count, kColumns); ++i) squares_[i] = float(kNaN), steps_[i] = 0;
  }

  void make_panels(int64_t count) {
    for (int64_t v = 0; v * kLanes < round_up(count, kColumns); ++v) {
      Vec<Word>* panel = panels_ + v / kVectors * kVectors * words_ + v % kVectors;
      put_in_lanes([&](int r) { return codes_ + (v * kLanes + r) * words_; }, words_, panel, kVectors);
      for (int64_t j = 0; Codes::kBias && j < words_; ++j)
        panel[j * kVectors] = (Vec<Word>)((Vec<uint32_t>)panel[j * kVectors] ^ 0x80808080);
    }
  }

  // Inserts into the row's sorted list those members that are nearer than its last link.
  void offer(int32_t row, const int32_t* members, const float* found, int64_t count) {
    const int64_t width = job_.width;
    int32_t* links = job_.links + row * width;
    float* distances = job_.distances + row * width;
    const SpinLock guard(graph_.coded()[row].lock);
    for (int64_t first = 0; first < count; first += kLanes) {
      for_each_bit(true_lanes(load(found + first) <= distances[width - 1]), [&](int r) {
        const float distance = found[first + r];
        const int32_t other = members[first + r];
        if (other == row || holds(links, width, other)) return;
        int64_t at = 0;
        for (int64_t j = 0; j < width; j += kLanes) at += __builtin_popcount(true_lanes(load(distances + j) < distance));
        while (at < width && distances[at] == distance && row_of(links[at]) < other) ++at;
        if (at == width) return;
        memmove(distances + at + 1, distances + at, (width - 1 - at) * sizeof(float));
        memmove(links + at + 1, links + at, (width - 1 - at) * sizeof(int32_t));
        distances[at] = distance, links[at] = 2 * other + 1;
      });
    }
  }

  const DescentJob& job_;
  const Graph graph_;
  const int64_t words_, segments_, most_;
  Buffer<Word> codes_;
  Buffer<Vec<Word>> panels_;
  Buffer<float> squares_, steps_;
  Buffer<Word> starts_;
  Buffer<float> found_;
};

constexpr int64_t kLeaf = 256;

// Splits `rows` among a few random pivots until the parts are leaves, and joins those.
void grow(Joiner& joiner, int32_t* rows, int32_t* spare, uint8_t* sides, int64_t count, uint64_t seed) {
  stop_if_interrupted();
  if (count <= kLeaf) return joiner.join(rows, count, count);
  const int n_pivots = int(min<int64_t>(Joiner::kColumns, ceil_div(count, kLeaf / 2)));
  int32_t pivots[Joiner::kColumns];
  for (int p = 0; p < n_pivots; ++p) pivots[p] = rows[mixed(seed << 8 | p) * count >> 32];
  joiner.sort_out(pivots, n_pivots, rows, count, sides);
  int64_t ends[Joiner::kColumns + 1] = {}, most = 0;
  for (int64_t i = 0; i < count; ++i) most = max(most, ++ends[sides[i] + 1]);
  if (most > count - count / 16) {  // a lopsided split, as among duplicates: cut at random
    fill<int64_t>(ends, Joiner::kColumns + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++ends[(sides[i] = uint8_t(mixed(seed << 32 | i) % n_pivots)) + 1];
  }
  for (int p = 0; p < Joiner::kColumns; ++p) ends[p + 1] += ends[p];
  for (int64_t i = 0; i < count; ++i) spare[ends[sides[i]]++] = rows[i];
  for (int64_t p = 0, begin = 0; p < Joiner::kColumns; begin = ends[p++])
    grow(joiner, spare + begin, rows + begin, sides + begin, ends[p] - begin, mixed(seed << 8 | (128 + p)));
}

// Lists the links that point to each row: all of them, or a uniform sample of `width`.
void reverse(const DescentJob& job, int32_t* reversed, int32_t* counts, int threads) {
  const int64_t n = job.bank.count, width = job.width, shares = min(threads, 8);
  fill<int32_t>(counts, n, 0);
  parallel(threads, shares, [&](Items items) {
    for (int64_t share; items.next(share);) {
      const int64_t begin = n * share / shares, end = n * (share + 1) / shares;
      for (int64_t from = 0, i = 0; from < n; ++from)
        for (; i < (from + 1) * width; ++i) {
          const int64_t to = row_of(job.links[i]);
          if (to < begin || to >= end) continue;
          const uint64_t seen = counts[to]++, room = width;
          const uint64_t slot = seen < room ? seen : mixed(i << 12 ^ job.round) * (seen + 1) >> 32;
          if (slot < room) reversed[to * width + slot] = int32_t(from) * 2 + (job.links[i] & 1);
        }
    }
  });
}

}  // namespace

int64_t graph_bytes(int64_t count, int64_t features) { return Graph(count, features, nullptr).bytes(); }

void encode_graph(const BankJob& job, int threads) {
  const Graph graph(job.count, job.rows.cols, job.prepared);
  place(graph.frame, job);
  parallel(threads, ceil_div(job.count, 256), [&](Items items) {
    WideRows rows(job.rows);
    RowCoder<Codes> encode(graph.frame);
    Buffer<double> x(job.rows.cols);
    for (int64_t block; items.next(block);)
      for (int64_t i = block * 256; i < min(job.count, block * 256 + 256); ++i) {
        rows.read(i, job.cosine, x);
        const Sizes<float> sizes = encode(x, job.cosine, 0, graph.code(i));
        const float square = sizes.square < 0 ? float(kNaN) : sizes.square;  // NaN keeps it out of all lists
        graph.coded()[i] = {square, sizes.step, false};
      }
  });
}

// Grows `n_trees` random trees, and compares the rows within each leaf.
void plant(const DescentJob& job, int64_t n_trees, int threads) {
  const int64_t n = job.bank.count;
  parallel(threads, n_trees, [&](Items items) {
    Joiner joiner(job, kLeaf);
    Buffer<int32_t> rows(n), spare(n);
    Buffer<uint8_t> sides(n);
    for (int64_t tree; items.next(tree);) {
      for (int64_t i = 0; i < n; ++i) rows[i] = int32_t(i);
      grow(joiner, rows, spare, sides, n, mixed(job.round << 16 | tree));
    }
  });
}

// Runs one round of descent, which compares the neighbours of each row with one another.
void descend(const DescentJob& job, int threads) {
  const int64_t n = job.bank.count, width = job.width;
  Buffer<int32_t> before(n * width), reversed(n * width), counts(n);
  reverse(job, reversed, counts, threads);
  for (int64_t i = 0; i < n * width; ++i) before[i] = job.links[i], job.links[i] &= job.links[i] < 0 ? -1 : -2;
  parallel(threads, ceil_div(n, 64), [&](Items items) {
    Joiner joiner(job, 2 * width);
    Buffer<int32_t> members(2 * width);
    for (int64_t block; items.next(block);)
      for (int64_t i = block * 64; i < min(n, block * 64 + 64); ++i) {
        const int32_t *to = before + i * width, *from = reversed + i * width;
        int64_t count = 0, fresh = 0;
        const auto add = [&](int32_t link) {
          members[count] = row_of(link);
          if (link & 1) members[count] = members[fresh], members[fresh++] = row_of(link);
          ++count;
        };
        for (int64_t j = 0; j < width && to[j] >= 0; ++j) add(to[j]);
        for (int64_t j = 0; j < min<int64_t>(width, counts[i]); ++j)
          if (!holds(to, width, row_of(from[j]))) add(from[j]);
        if (fresh) joiner.join(members, count, fresh);
      }
  });
}

// Measures the first links of the rows `at` exactly, and writes the k nearest of them in order.
void measure_links(const DescentJob& job, const int64_t* at, int64_t count, int64_t k, int64_t* indices,
                   double* distances, int threads) {
  const int64_t measured = min(job.width, k + max<int64_t>(4, k / 4));
  parallel(threads, ceil_div(count, 64), [&](Items items) {
    WideRows rows(job.bank.rows);
    Buffer<double> x(job.bank.rows.cols), y(job.bank.rows.cols);
    Buffer<Neighbour> heap(k);
    for (int64_t block; items.next(block);)
      for (int64_t i = block * 64; i < min(count, block * 64 + 64); ++i) {
        const int32_t* links = job.links + at[i] * job.width;
        Smallest<Neighbour> found = {heap, k, 0};
        for (int64_t j = 0; j < measured && links[j] >= 0; ++j) rows.will_read(row_of(links[j]));
        rows.read(at[i], job.bank.cosine, x);
        for (int64_t j = 0; j < measured && links[j] >= 0; ++j) {
          const double factor = job.bank.cosine ? rows.read(row_of(links[j]), true, y) : 1;
          found.add({rows.distance(x, row_of(links[j]), factor, job.bank.cosine), row_of(links[j])});
        }
        while (found.size) {
          const Neighbour last = found.pop();
          indices[at[i] * k + found.size] = last.id, distances[at[i] * k + found.size] = last.distance;
        }
      }
  });
}

}  // namespace ucl::UCL_ISA
