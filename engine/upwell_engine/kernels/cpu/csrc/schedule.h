// Runs a list of phases in one parallel region. A phase is cut into chunks, and starts when all chunks of the
// one before are done. Nobody waits for a thread as such, so one that loses its core delays only its chunk.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>
#include <vector>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "simd.h"

struct Worker {
  int index, count;
  char* shared;  // carries data from one phase to the next
  char* own;
  bool has_next_chunk;  // whether this worker is likely to get the chunk after its present one

  // Each worker starts on its own run of a phase's chunks, so it reads one stream that it can prefetch.
  i64 share_start(i64 chunks, int worker) const { return divide_up(chunks * worker, count); }
};

class Schedule {
 public:
  using Work = std::function<void(i64 chunk, const Worker&)>;

  explicit Schedule(int threads) : threads(threads) {}

  const int threads;

  void add(i64 chunks, Work work) {
    if (chunks > 0) phases_.push_back({chunks, std::move(work)});
    parallel_ |= chunks > 1;
  }

  // Adds a phase that calls work(row, worker) for each row.
  template <class RowWork> void add_rows(i64 rows, RowWork work) {
    int each = std::min<i64>(divide_up(rows, threads), 12), count = rows;
    if (rows == 0) return;
    add(divide_up(rows, each), [work, each, count](i64 chunk, const Worker& worker) {
      for (i64 row = chunk * each; row < std::min<i64>(count, (chunk + 1) * each); row++) work(row, worker);
    });
  }

  void reserve_shared(i64 bytes) { shared_lines_ = std::max(shared_lines_, divide_up(bytes, kCacheLine)); }
  void reserve_own(i64 bytes) { own_lines_ = std::max(own_lines_, divide_up(bytes, kCacheLine)); }

  void run() {
    static thread_local std::vector<Line> scratch;
#ifdef __SANITIZE_ADDRESS__
    scratch = std::vector<Line>();
#endif
    scratch.resize(std::max<size_t>(scratch.size(), shared_lines_ + threads * own_lines_));
    Line* lines = scratch.data();
    cursors_ = std::make_unique<Counter[]>(threads);
    auto work_as = [&](int index, int count) {
      work({index, count, (char*)lines, (char*)(lines + shared_lines_ + index * own_lines_), false});
    };
#ifdef _OPENMP
#pragma omp parallel num_threads(threads) if (parallel_)
    work_as(omp_get_thread_num(), omp_get_num_threads());
#else
    work_as(0, 1);
#endif
  }

 private:
  struct Phase { i64 chunks; Work work; };
  struct alignas(kCacheLine) Line { char bytes[kCacheLine]; };
  struct alignas(2 * kCacheLine) Counter { std::atomic<i64> value{0}; };

  // Chunks are numbered through all phases, so no counter is ever reset, and a late thread just falls through.
  void work(Worker worker) {
    i64 first = 0;
    for (const Phase& phase : phases_) {
      i64 end = first + phase.chunks;
      for (int turn = 0; turn < worker.count && done_.value.load(std::memory_order_acquire) < end; turn++) {
        int owner = (worker.index + turn) % worker.count;
        i64 from = first + worker.share_start(phase.chunks, owner), finished = 0;
        i64 to = first + worker.share_start(phase.chunks, owner + 1);
        for (i64 chunk; (chunk = claim(cursors_[owner], from, to)) < to; finished++) {
          worker.has_next_chunk = turn == 0 && chunk + 1 < to;
          phase.work(chunk - first, worker);
        }
        if (finished) done_.value.fetch_add(finished, std::memory_order_release);
      }
      wait_until_done(first = end);
    }
  }

  static i64 claim(Counter& cursor, i64 from, i64 to) {
    if (from == to) return to;
    i64 seen = cursor.value.load(std::memory_order_relaxed);
    while (seen < to && !cursor.value.compare_exchange_weak(seen, std::max(seen, from) + 1)) {}
    return std::max(seen, from);
  }

  void wait_until_done(i64 chunks) {
    using namespace std::chrono;
    steady_clock::time_point start;
    for (i64 spins = 0; done_.value.load(std::memory_order_acquire) < chunks; spins++) {
      if (spins < kSpins) {
#ifdef __SSE2__
        _mm_pause();
#endif
      } else if (spins == kSpins) {
        start = steady_clock::now();
      } else if (steady_clock::now() - start < microseconds(200)) {
        std::this_thread::yield();
      } else {
        // The chunk's thread has lost its core. The system will move it to this one only if this one is idle.
        std::this_thread::sleep_for(microseconds(30));
      }
    }
  }

  static constexpr i64 kSpins = 1000;

  std::vector<Phase> phases_;
  bool parallel_ = false;
  i64 shared_lines_ = 0, own_lines_ = 0;
  std::unique_ptr<Counter[]> cursors_;
  Counter done_;
};
