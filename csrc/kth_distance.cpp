// The squared distance from each query to its k-th nearest row of a bank.
//
// The screen gives each pair an interval. A row stays a candidate while its interval starts below
// the k-th lowest end so far, and exact distances decide among those that overlap at the last.
#include "isa.h"
#include "nearest.h"

namespace ucl::UCL_ISA {
namespace {

// The largest of the k smallest values that it was given: a max-heap.
template <class T>
class KthSmallest {
 public:
  KthSmallest() = default;
  KthSmallest(T* storage, int64_t k) : heap_(storage), k_(k) { fill(heap_, k, T(kInf)); }

  T value() const { return heap_[0]; }

  void add(T value) {
    if (!(value < heap_[0])) return;
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < k_; at = child) {
      child += child + 1 < k_ && heap_[child + 1] > heap_[child];
      if (!(heap_[child] > value)) break;
      heap_[at] = heap_[child];
    }
    heap_[at] = value;
  }

 private:
  T* heap_;
  int64_t k_;
};

// One thread's search.
template <class T>
class Neighbours {
 public:
  Neighbours(const Panels<T>& bank, int64_t k)
      : bank_(bank),
        k_(k),
        capacity_(3 * k + 256),
        tile_(bank.frame),
        products_(kBlock * kTileVectors),
        candidates_(kTile * capacity_),
        heaps_(kTile * k),
        exact_(capacity_),
        scratch_(k) {}

  void search(const T* const* queries, int count, T* distances) {
    const int64_t d = bank_.frame.shape.features;
    tile_.encode([&](int r) { return queries[r]; }, count);
    uint64_t live = 0;
    for (int r = 0; r < count; ++r) {
      lanes_[r] = {queries[r], candidates_ + r * capacity_, 0, {heaps_ + r * k_, k_}};
      live |= uint64_t(all_finite(queries[r], d)) << r;
    }
    fill(limits_, kTile, float(kInf));
    for (int64_t begin = 0; begin < bank_.count; begin += kBlock) {
      tile_.multiply_by(bank_, begin, min(bank_.padded, begin + kBlock), products_);
      for (int v = 0; v < kTileVectors; ++v) sift(v, unsigned(live >> v * kLanes) & ((1u << kLanes) - 1), begin);
    }
    for (int r = 0; r < count; ++r) distances[r] = T(live >> r & 1 ? finish(lanes_[r]) : kNaN);
  }

 private:
  static constexpr int64_t kBlock = 24 * kPanel;

  struct Candidate {
    float low, high;
    int32_t row;
  };
  struct Query {
    const T* x;
    Candidate* candidates;
    int64_t count;
    KthSmallest<float> limit;
  };

  void sift(int v, unsigned live, int64_t begin) {
    Floats limit = load(limits_ + v * kLanes);
    for (int64_t c = begin, end = min(bank_.count, begin + kBlock); c < end; ++c) {
      const Floats low = tile_.score(v, products_[(c - begin) * kTileVectors + v], bank_.norms[c], bank_.offsets[c]);
      const unsigned close = live & ~true_lanes(low > limit);
      if (!close) continue;
      const Floats high = tile_.ceiling(bank_.frame.shape, v, low, splat(bank_.norms[c]));
      for_each_bit(close, [&](int r) {
        Query& query = lanes_[v * kLanes + r];
        const bool bounded = low[r] > float(-kInf);  // not so for rows that could not be encoded
        if (query.count == capacity_) make_room(query);
        query.candidates[query.count++] = {bounded ? low[r] : float(-kInf), bounded ? high[r] : float(kInf), int32_t(c)};
        if (bounded) query.limit.add(high[r]);
        limits_[v * kLanes + r] = query.limit.value();
      });
      limit = load(limits_ + v * kLanes);
    }
  }

  template <class Keep>
  static void filter(Query& query, Keep keep) {
    int64_t kept = 0;
    for (int64_t i = 0; i < query.count; ++i) {
      const bool stays = keep(i);
      query.candidates[kept] = query.candidates[i];
      kept += stays;
    }
    query.count = kept;
  }

  static void drop_the_far(Query& query) {
    filter(query, [&](int64_t i) { return query.candidates[i].low <= query.limit.value(); });
  }

  // The rank-th smallest of the candidates' exact distances, which are left in exact_.
  double measure(const Query& query, int64_t rank) {
    const int64_t d = bank_.frame.shape.features;
    KthSmallest<double> kth(scratch_, rank);
    for (int64_t i = 0; i < query.count; ++i)
      kth.add(exact_[i] = squared_distance(query.x, bank_.centroids + query.candidates[i].row * d, d));
    return kth.value();
  }

  void make_room(Query& query) {
    drop_the_far(query);
    if (query.count < capacity_ - 128) return;
    // The screen cannot tell these apart, as with duplicates. Keep exactly the k nearest.
    const double kth = measure(query, k_);
    int64_t ties = k_;
    for (int64_t i = 0; i < query.count; ++i) ties -= exact_[i] < kth;
    filter(query, [&](int64_t i) { return exact_[i] < kth || (exact_[i] == kth && ties-- > 0); });
  }

  double finish(Query& query) {
    drop_the_far(query);
    // What ends below the k-th lowest start is nearer than the answer, and need only be counted.
    KthSmallest<double> start(scratch_, k_);
    for (int64_t i = 0; i < query.count; ++i) start.add(query.candidates[i].low);
    const int64_t before = query.count;
    filter(query, [&](int64_t i) { return !(query.candidates[i].high < start.value()); });
    return measure(query, k_ - (before - query.count));
  }

  const Panels<T>& bank_;
  const int64_t k_, capacity_;
  Tile<T> tile_;
  Buffer<Vec<Code>> products_;
  Buffer<Candidate> candidates_;
  Buffer<float> heaps_;
  Buffer<double> exact_, scratch_;
  Query lanes_[kTile];
  float limits_[kTile];
};

template <class T>
bool search_all(const KthDistanceJob& job, int threads) {
  const int64_t n = job.queries.rows, d = job.queries.cols;
  const Moments<T> moments(contiguous_matrix((const T*)job.bank, job.n_bank, d), threads);
  if (moments.bad_row >= 0) return false;
  const Frame<T> frame(moments, d);
  Panels<T> bank(frame, (const T*)job.bank, job.n_bank);
  bank.refresh_all(threads);
  parallel(threads_for(search_work(job.n_bank, d) * n, threads), ceil_div(n, kTile), [&](Items items) {
    RowReader<T> read(job.queries, kTile);
    Neighbours<T> neighbours(bank, job.k);
    const T* queries[kTile];
    for (int64_t i; items.next(i);) {
      const int count = int(min<int64_t>(kTile, n - i * kTile));
      for (int r = 0; r < count; ++r) queries[r] = read(i * kTile + r, r);
      neighbours.search(queries, count, (T*)job.distances + i * kTile);
    }
  });
  return true;
}

}  // namespace

bool kth_distance(const KthDistanceJob& job, int threads) {
  return job.in_double ? search_all<double>(job, threads) : search_all<float>(job, threads);
}

}  // namespace ucl::UCL_ISA
