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
#elif defined(UPWELL_LIBGOMP)
// What GCC turns a parallel region into. Clang's pragmas would call its own runtime, a second pool of threads.
extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
extern "C" int omp_get_thread_num(), omp_get_num_threads();
#endif

#include "simd.h"

struct Worker {
  char* shared;  // carries data from one phase to the next
  char* own;
  bool has_next_chunk;  // whether this worker is likely to get the chunk after its present one
  const char* next_weights;  // the first that it will read in a later phase
};

class Schedule {
 public:
  using Work = std::function<void(i64 chunk, const Worker&)>;

  // The weights that a phase streams through: chunk i reads part i % parts.
  struct Stream { const char* data; i64 parts, part_bytes; };

  explicit Schedule(int threads) : threads(threads) {}

  const int threads;

  void add(i64 chunks, Work work, Stream stream = {}) {
    if (chunks == 0) return;
    add_work(chunks, 0, std::move(work));
    if (stream.data)
      for (; without_stream_ + 1 < phases_.size(); without_stream_++)
        phases_[without_stream_].next_stream = stream, phases_[without_stream_].next_chunks = chunks;
  }

  // Calls work(row, worker) for each row. It must touch no other row, since it may join the phase before it.
  template <class RowWork> void add_rows(int rows, RowWork work) {
    if (rows == 0) return;
    int each = std::min<i64>(divide_up(rows, threads), 12);
    add_work(divide_up(rows, each), rows, [work, each, rows](i64 chunk, const Worker& worker) {
      for (i64 row = chunk * each; row < std::min<i64>(rows, (chunk + 1) * each); row++) work(row, worker);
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
    scratch_ = scratch.data();
    cursors_ = std::make_unique<Counter[]>(threads);
    [[maybe_unused]] bool parallel =
        std::any_of(phases_.begin(), phases_.end(), [](const Phase& p) { return p.chunks > 1; });
#ifdef _OPENMP
#pragma omp parallel num_threads(threads) if (parallel)
    work(omp_get_thread_num(), omp_get_num_threads());
#elif defined(UPWELL_LIBGOMP)
    auto body = [](void* self) noexcept { ((Schedule*)self)->work(omp_get_thread_num(), omp_get_num_threads()); };
    GOMP_parallel(body, this, parallel ? threads : 1, 0);
#else
    work(0, 1);
#endif
  }

 private:
  // Chunks are numbered through all phases, so no counter is ever reset, and a late thread just falls through.
  struct Phase {
    i64 first_chunk, chunks, rows;
    size_t first_work, end_work;
    Stream next_stream;
    i64 next_chunks;
  };
  struct Bytes { const char *begin, *end; };
  struct alignas(kCacheLine) Line { char bytes[kCacheLine]; };
  struct alignas(2 * kCacheLine) Counter { std::atomic<i64> value{0}; };

  static constexpr i64 kSpins = 1000, kMostBytesAhead = 256 << 10;

  // Work joins the phase before it wherever no thread has to wait for another between the two.
  void add_work(i64 chunks, i64 rows, Work work) {
    Phase last = phases_.empty() ? Phase{} : phases_.back();
    bool joins = (chunks == 1 && last.chunks == 1) || (rows > 0 && rows == last.rows);
    if (!joins) phases_.push_back({last.first_chunk + last.chunks, chunks, rows, works_.size(), 0, {}, 0});
    works_.push_back(std::move(work));
    phases_.back().end_work = works_.size();
  }

  // Each thread starts on its own run of a phase's chunks, so it reads one stream that it can prefetch.
  static i64 share_start(i64 chunks, int thread, int team) { return divide_up(chunks * thread, team); }

  static Bytes next_weights(const Phase& phase, int thread, int team) {
    const Stream& stream = phase.next_stream;
    if (!stream.data) return {};
    i64 first = share_start(phase.next_chunks, thread, team), part = first % stream.parts;
    i64 parts = std::min(share_start(phase.next_chunks, thread + 1, team) - first, stream.parts - part);
    const char* begin = stream.data + part * stream.part_bytes;
    return {begin, begin + std::min(parts * stream.part_bytes, kMostBytesAhead)};
  }

  void work(int thread, int team) {
    Worker worker{(char*)scratch_, (char*)(scratch_ + shared_lines_ + thread * own_lines_), false, nullptr};
    Bytes ahead{};
    for (const Phase& phase : phases_) {
      if (Bytes next = next_weights(phase, thread, team); next.begin != worker.next_weights)
        ahead = next, worker.next_weights = next.begin;
      for (int turn = 0; turn < team && !is_done(phase); turn++)
        run_share(phase, (thread + turn) % team, team, worker);
      wait_for(phase, ahead);
    }
  }

  void run_share(const Phase& phase, int owner, int team, Worker& worker) {
    i64 from = phase.first_chunk + share_start(phase.chunks, owner, team), finished = 0;
    i64 to = phase.first_chunk + share_start(phase.chunks, owner + 1, team);
    for (i64 chunk = from - 1; chunk + 1 < to && (chunk = claim(cursors_[owner], from, to)) < to; finished++) {
      worker.has_next_chunk = chunk + 1 < to;
      for (size_t i = phase.first_work; i < phase.end_work; i++) works_[i](chunk - phase.first_chunk, worker);
    }
    if (finished) done_.value.fetch_add(finished, std::memory_order_release);
  }

  static i64 claim(Counter& cursor, i64 from, i64 to) {
    i64 seen = cursor.value.load(std::memory_order_relaxed);
    while (seen < to && !cursor.value.compare_exchange_weak(seen, std::max(seen, from) + 1)) {}
    return std::max(seen, from);
  }

  bool is_done(const Phase& phase) const {
    return done_.value.load(std::memory_order_acquire) >= phase.first_chunk + phase.chunks;
  }

  // Fetches weights while it spins, since decoding is bound by memory.
  void wait_for(const Phase& phase, Bytes& ahead) const {
    for (int spin = 0; spin < kSpins; spin++) {
      if (is_done(phase)) return;
      if (ahead.begin >= ahead.end) relax();
      for (int i = 0; i < 8 && ahead.begin < ahead.end; i++, ahead.begin += kCacheLine) prefetch(ahead.begin);
    }
    using namespace std::chrono;
    for (auto since = steady_clock::now(); !is_done(phase);) {
      if (steady_clock::now() - since < microseconds(200)) std::this_thread::yield();
      // The chunk's thread has lost its core. The system will move it to this one only if this one is idle.
      else std::this_thread::sleep_for(microseconds(30));
    }
  }

  std::vector<Phase> phases_;
  std::vector<Work> works_;
  size_t without_stream_ = 0;
  i64 shared_lines_ = 0, own_lines_ = 0;
  Line* scratch_ = nullptr;
  std::unique_ptr<Counter[]> cursors_;
  Counter done_;
};
