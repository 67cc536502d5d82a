// Finds each query's k nearest rows of a prepared bank, and merges them into its list so far.
//
// The codes give each pair's distance an interval. A row stays a candidate while its interval
// starts below the k-th lowest upper end, and exact distances decide among the candidates. Lists
// are ordered by distance and then by index, so the result depends on neither the codes nor the
// threads.
#include "bank.h"
#include "isa.h"
#include "smallest.h"

namespace ucl::UCL_ISA {
namespace {

// Searches some panels of the bank for a block of queries, on one thread.
template <class Codes>
class Search {
  using Word = typename Codes::Word;

 public:
  Search(const NeighboursJob& job, const Bank<Codes>& bank, int64_t block)
      : job_(job),
        bank_(bank),
        capacity_(3 * job.k + 192),
        queries_(job.queries),
        rows_(job.bank.rows),
        encode_(bank),
        x_(bank.features),
        block_(block),
        codes_(block * bank.width),
        starts_(block * bank.segments),
        candidates_(block * capacity_),
        ends_(block * job.k),
        found_(block * job.k) {}

  // Searches the panels for `count` queries from `first` on. `lock` guards these queries' lists.
  void run(int64_t first, int64_t count, int64_t first_panel, int64_t end_panel, bool& lock) {
    {
      const SpinLock guard(lock);
      for (int64_t q = 0; q < count; ++q) block_[q].farthest = job_.distances[(job_.at[first + q] + 1) * job_.k - 1];
    }
    for (int64_t q = 0; q < count; ++q) {
      queries_.will_read(job_.at[first + min(q + 2, count - 1)]);
      begin(q, job_.at[first + q]);
    }
    for (int64_t panel = first_panel; panel < end_panel; ++panel) {
      if (panel % 64 == 0) stop_if_interrupted();
      int64_t q = 0;
      for (; q + kQueriesAtOnce <= count; q += kQueriesAtOnce) compare<kQueriesAtOnce>(q, panel);
      for (; q + 2 <= count; q += 2) compare<2>(q, panel);
      if (q < count) compare<1>(q, panel);
    }
    for (int64_t q = 0; q < count; ++q) drop_the_far(block_[q]), measure(block_[q]);
    const SpinLock guard(lock);
    for (int64_t q = 0; q < count; ++q) merge(block_[q]);
  }

  int64_t measured = 0;

 private:
  struct Candidate {
    float low, high;
    int32_t place;
  };
  struct Query {
    Sizes<float> sizes;
    float limit;  // no row whose interval starts above this is among the nearest
    int64_t row, count;
    double factor, farthest;
    Candidate* candidates;
    Smallest<float> ends;
    Smallest<Neighbour> found;
  };

  void begin(int64_t q, int64_t row) {
    Query& query = block_[q];
    query.factor = queries_.read(query.row = row, job_.bank.cosine, x_);
    query.sizes = encode_(x_, job_.bank.cosine, 0, codes_ + q * bank_.width);
    find_starts<Codes>(codes_ + q * bank_.width, bank_.width, starts_ + q * bank_.segments);
    query.count = 0, query.candidates = candidates_ + q * capacity_;
    query.ends = {ends_ + q * job_.k, job_.k, 0}, query.found = {found_ + q * job_.k, job_.k, 0};
    query.limit = scaled(query.farthest);
    if (query.factor != query.factor) query.sizes.square = float(kNaN);  // so that no row becomes a candidate
  }

  float scaled(double distance) const { return float(distance * bank_.gain() * bank_.gain() * (1 + 0x1p-20)) + 1e-22f; }

  template <int kCount>
  UCL_INLINE void compare(int64_t first, int64_t panel) {
    Vec<Word> products[kCount * kPanelVectors];
    multiply_codes<Codes, kCount, kPanelVectors, Word>(bank_.codes(panel), codes_ + first * bank_.width, bank_.width,
                                                       starts_ + first * bank_.segments, products);
    const Sizes<Floats>* theirs = bank_.sizes(panel);
    for (int q = 0; q < kCount; ++q) {
      Query& query = block_[first + q];
      const Sizes<float> own = query.sizes;
      Floats low[kPanelVectors], least = splat(float(kInf));
      UCL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        low[v] = lower_bounds(own, theirs[v], products[q * kPanelVectors + v]);
        least = min(low[v], least);
      }
      if (true_lanes(least + own.square <= query.limit)) keep(query, panel, low);
    }
  }

  // Adds the panel's rows that are within the query's limit as candidates, and tightens the limit.
  __attribute__((noinline)) void keep(Query& query, int64_t panel, const Floats* lows) {
    const Sizes<float> own = query.sizes;
    for (int v = 0; v < kPanelVectors; ++v) {
      const Sizes<Floats>& theirs = bank_.sizes(panel)[v];
      const Floats low = lows[v] + own.square;
      const unsigned close = true_lanes(low <= query.limit);
      if (!close) continue;
      const Floats doubt = 4.01f * (theirs.length * own.residual + theirs.residual * own.length) +
                           3 * bank_.slack * (theirs.length * theirs.length + own.length * own.length);
      const Floats high = low > float(-kInf) ? low + doubt + 1e-22f : splat(float(kInf));
      if (query.count + kLanes > capacity_) make_room(query);
      for_each_bit(close, [&](int r) {
        const int64_t place = panel * kPanelRows + v * kLanes + r;
        if (place >= bank_.count || (job_.others_only && job_.bank.ids[place] == query.row)) return;
        query.candidates[query.count++] = {low[r], high[r], int32_t(place)};
        if (high[r] < query.limit) query.ends.add(high[r]);
      });
      if (query.ends.full()) query.limit = min(query.limit, query.ends.top());
    }
  }

  static void drop_the_far(Query& query) {
    int64_t kept = 0;
    for (int64_t i = 0; i < query.count; ++i) {
      query.candidates[kept] = query.candidates[i];
      kept += query.candidates[kept].low <= query.limit;
    }
    query.count = kept;
  }

  void make_room(Query& query) {
    drop_the_far(query);
    if (query.count > capacity_ - 96) measure(query);
  }

  // Measures the candidates exactly. The likely ones go first, and rule out many of the rest.
  void measure(Query& query) {
    if (!query.count) return;
    queries_.read(query.row, job_.bank.cosine, x_);
    Candidate* candidates = query.candidates;
    int64_t likely = 0;
    for (int64_t i = 0; i < query.count; ++i) {
      const Candidate candidate = candidates[i];
      if (candidate.high <= query.limit) candidates[i] = candidates[likely], candidates[likely++] = candidate;
    }
    for (int64_t i = 0; i < query.count; ++i) {
      if (i + 1 < query.count && candidates[i + 1].low <= query.limit)
        rows_.will_read(job_.bank.ids[candidates[i + 1].place]);
      if (candidates[i].low > query.limit) continue;
      query.found.add({distance(query, candidates[i].place), job_.bank.ids[candidates[i].place]});
      if (query.found.full()) query.limit = min(query.limit, scaled(query.found.top().distance));
      ++measured;
    }
    query.count = 0;
  }

  double distance(const Query& query, int64_t place) {
    const double factor = bank_.factors()[place];
    if (factor == kInf || query.factor == kInf) return 2;  // a zero row has cosine 0 with all
    return rows_.distance(x_, job_.bank.ids[place], factor, job_.bank.cosine);
  }

  void merge(Query& query) {
    const int64_t k = job_.k;
    double* distances = job_.distances + query.row * k;
    int64_t* ids = job_.indices + query.row * k;
    if (query.factor != query.factor)
      for (int64_t j = 0; j < k; ++j) distances[j] = kNaN, ids[j] = j;
    // The merge runs from the back: `old` list entries and `size` found ones precede place old +
    // size.
    for (int64_t old = k; query.found.size;) {
      const bool stays = old > 0 && query.found.top() < Neighbour{distances[old - 1], ids[old - 1]};
      const Neighbour last = stays ? (--old, Neighbour{distances[old], ids[old]}) : query.found.pop();
      if (const int64_t to = old + query.found.size; to < k) distances[to] = last.distance, ids[to] = last.id;
    }
  }

  const NeighboursJob& job_;
  const Bank<Codes>& bank_;
  const int64_t capacity_;
  WideRows queries_, rows_;
  RowCoder<Codes> encode_;
  Buffer<double> x_;
  Buffer<Query> block_;
  Buffer<Word> codes_, starts_;
  Buffer<Candidate> candidates_;
  Buffer<float> ends_;
  Buffer<Neighbour> found_;
};

template <class Codes>
int64_t search(const NeighboursJob& job, int threads) {
  const Bank<Codes> bank(job.bank.count, job.queries.cols, job.bank.prepared);
  threads = threads_for(double(job.count) * (bank.count + 64) * (bank.width + 8) / kLanes, threads);
  // A block's codes and candidates stay in the second-level cache while the bank streams past.
  const int64_t fitting = max<int64_t>(1, 400'000 / (4 * bank.width + 56 * job.k + 512));
  // With few queries, reading the bank is the main cost, so the threads split the bank instead.
  const bool few = job.count <= min<int64_t>(fitting, 24 * threads);
  const int64_t parts = few ? min<int64_t>(threads, bank.panels) : 1;
  const int64_t wanted = few ? 1 : round_up(ceil_div(job.count, fitting), threads);
  const int64_t block = round_up(ceil_div(job.count, wanted), kQueriesAtOnce), blocks = ceil_div(job.count, block);
  Buffer<bool> locks(blocks);
  fill<bool>(locks, blocks, false);
  int64_t measured = 0;
  parallel(threads, blocks * parts, [&](Items items) {
    Search<Codes> own(job, bank, block);
    for (int64_t i; items.next(i);) {
      const int64_t first = i / parts * block, part = i % parts;
      own.run(first, min(block, job.count - first), bank.panels * part / parts, bank.panels * (part + 1) / parts,
              locks[i / parts]);
    }
    __atomic_fetch_add(&measured, own.measured, __ATOMIC_RELAXED);
  });
  return measured;
}

// Past 65,536 features, a sum of int8 products could leave int32.
bool is_coarse(bool wanted, int64_t features) { return wanted && features <= 65536; }

}  // namespace

int64_t bank_bytes(int64_t count, int64_t features, bool coarse) {
  return is_coarse(coarse, features) ? Bank<CoarseCodes>(count, features, nullptr).bytes()
                                     : Bank<FineCodes>(count, features, nullptr).bytes();
}

bool prepare_bank(const BankJob& job, int threads) {
  return is_coarse(job.coarse, job.rows.cols) ? prepare<CoarseCodes>(job, threads) : prepare<FineCodes>(job, threads);
}

int64_t neighbours(const NeighboursJob& job, int threads) {
  return is_coarse(job.bank.coarse, job.queries.cols) ? search<CoarseCodes>(job, threads) : search<FineCodes>(job, threads);
}

}  // namespace ucl::UCL_ISA
