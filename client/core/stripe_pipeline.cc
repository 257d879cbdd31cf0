#include "client/core/stripe_pipeline.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <exception>

#include "client/core/streaming_copy.h"
#include "common/base/host.h"

namespace gpumemd::core {
namespace {

constexpr int kMaxDepth = 4;
constexpr std::uint64_t kLongestStripe = 4 * kMiB;

struct Geometry {
  int workers;
  int depth;  // Each worker's slots of staging. With two or more, it works while a stripe travels.
  std::uint64_t stripe_bytes;
};

Geometry GeometryFor(std::uint64_t size, std::uint64_t staging_bytes) {
  // More than ten only queue for the bus, and the daemon needs CPUs too.
  static const std::uint64_t most_workers = std::clamp(AvailableCpus(), 4U, 12U) - 2;
  constexpr std::uint64_t kLeastForWorker = 512 * kKiB;
  const auto workers =
      static_cast<int>(std::clamp<std::uint64_t>(size / kLeastForWorker, 1, most_workers));
  const int depth = workers == 1 ? kMaxDepth : 2;
  // Short stripes lose time to their fixed cost, which equals moving about this many bytes. Long
  // ones lose it at the start, where the first stripe overlaps with nothing. The sum of the two
  // losses is least at the geometric mean of that cost and the transfer's size.
  constexpr double kStripeCostBytes = 64 * kKiB;
  const auto best =
      static_cast<std::uint64_t>(std::sqrt(kStripeCostBytes * static_cast<double>(size)));
  return {workers, depth,
          std::bit_floor(std::min({best, kLongestStripe, staging_bytes / workers / depth}))};
}

Status FillSlot(const Transfer& transfer, std::uint64_t offset, MutableBytes slot) {
  if (const auto* read = std::get_if<Reader>(&transfer.local)) return (*read)(offset, slot);
  const std::byte* from = std::get<std::byte*>(transfer.local) + offset;
  // Non-temporal stores make the short stripes of small transfers up to a third faster, as those
  // would otherwise stay in one core's own cache. They make long stripes a fifth slower, as the bus
  // then reads them from memory and not from the shared cache.
  if (transfer.size <= 16 * kMiB) {
    StreamingCopy(slot.data(), from, slot.size());
  } else {
    std::memcpy(slot.data(), from, slot.size());
  }
  return OkStatus();
}

void EmptySlot(const Transfer& transfer, std::uint64_t offset, Bytes slot) {
  std::byte* const to = std::get<std::byte*>(transfer.local) + offset;
  // A download this large would only evict everything else from the caches.
  if (transfer.size > 64 * kMiB) {
    StreamingCopy(to, slot.data(), slot.size());
  } else {
    std::memcpy(to, slot.data(), slot.size());
  }
}

// Moves one transfer on several workers, of which the calling thread is number 0. Each has its own
// slots of staging. Replies come in the order of posting, and one of the waiting workers at a time
// reads them for all. The workers share ownership of this object, because Run does not wait for one
// that starts only after the transfer has ended.
class Pipeline : public std::enable_shared_from_this<Pipeline> {
 public:
  Pipeline(Session& session, RingClient& ring, const Transfer& transfer, Geometry geometry)
      : session_(session),
        ring_(ring),
        transfer_(transfer),
        size_(transfer.size),
        geometry_(geometry),
        workers_(geometry.workers) {}

  Status Run() {
    Work(0);
    const auto all_done = [this] { return working_ == 0; };
    workers_[0].spinner.Spin(all_done);
    auto lock = LockBriefly(mutex_);
    while (!workers_[0].woken.wait_for(lock, kPollInterval, all_done)) {
      lock.unlock();
      Watch();
      lock.lock();
    }
    if (thrown_) std::rethrow_exception(thrown_);
    return status_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Posted {
    std::uint64_t offset;
    MutableBytes slot;
    std::uint64_t number;  // Its place among those posted, from 1. Zero for none.
  };

  struct Worker {
    Spinner spinner;
    std::condition_variable woken;
    std::uint64_t awaited = 0;  // While it sleeps. Guarded by mutex_.
  };

  bool MoreToTake() const { return !failed_ && next_ < size_; }

  void Work(int index) {
    {
      const auto lock = LockBriefly(mutex_);
      if (!MoreToTake()) return;
      ++working_;
    }
    // Workers start each other as a binary tree, since waking a thread takes as long as moving a
    // small stripe.
    for (const int child : {(2 * index) + 1, (2 * index) + 2}) {
      if (child >= geometry_.workers) break;
      session_.executor()
          .Run([self = shared_from_this(), child] { self->Work(child); })
          .IgnoreError();
    }
    Guard([&] { return MoveShare(index); });
    const auto lock = LockBriefly(mutex_);
    if (--working_ == 0) workers_[0].woken.notify_one();
  }

  Status MoveShare(int index) {
    const MutableBytes slots =
        ring_.staging().subspan(index * geometry_.depth * geometry_.stripe_bytes);
    std::array<Posted, kMaxDepth> in_flight{};
    // Cycles through the worker's slots, until each has been drained and found no stripe left to
    // take.
    for (int step = 0, unused = 0; unused < geometry_.depth && !failed_; ++step) {
      Posted& stripe = in_flight[step % geometry_.depth];
      if (stripe.number != 0) {
        RETURN_IF_ERROR(Await(index, std::exchange(stripe.number, 0)));
        if (!transfer_.is_upload) EmptySlot(transfer_, stripe.offset, stripe.slot);
        done_ += stripe.slot.size();
        if (index == 0) Watch();
      }
      stripe.offset = next_.fetch_add(geometry_.stripe_bytes);
      if (stripe.offset >= size_) {
        ++unused;
        continue;
      }
      stripe.slot = slots.subspan(step % geometry_.depth * geometry_.stripe_bytes,
                                  std::min(geometry_.stripe_bytes, size_ - stripe.offset));
      if (transfer_.is_upload) RETURN_IF_ERROR(FillSlot(transfer_, stripe.offset, stripe.slot));
      Post(stripe);
    }
    return OkStatus();
  }

  void Post(Posted& stripe) {
    auto lock = LockBriefly(mutex_);
    ring_.Post(ring::Kind::kStripe, stripe.offset, stripe.slot.size(),
               static_cast<std::uint64_t>(stripe.slot.data() - ring_.staging().data()));
    stripe.number = ++posted_;
    lock.unlock();
    ring_.Wake();
  }

  Status Await(int index, std::uint64_t number) {
    Worker& worker = workers_[index];
    const auto can_go_on = [&] { return arrived_ >= number || !reading_ || failed_; };
    while (arrived_ < number) {
      if (failed_) return Stopped();
      if (!reading_.exchange(true)) {
        // After a failure reading_ stays set, so that no other worker reads the ring.
        RETURN_IF_ERROR(ReadUntil(index, number));
        reading_ = false;
        WakeWorkers();
      } else if (!worker.spinner.Spin(can_go_on)) {
        std::unique_lock lock(mutex_);
        worker.awaited = number;
        worker.woken.wait_for(lock, kPollInterval, can_go_on);
        worker.awaited = 0;
        lock.unlock();
        if (index == 0) Watch();
      }
    }
    // If this worker was woken to be the next reader, another must take that role.
    if (!reading_) WakeWorkers();
    return OkStatus();
  }

  Status ReadUntil(int index, std::uint64_t number) {
    const auto check_stop = [this, index] {
      if (index == 0) Watch();
      return failed_ ? Stopped() : OkStatus();
    };
    while (arrived_ < number) {
      RETURN_IF_ERROR(ring_.Receive({session_.timeout(), check_stop}));
      if (++arrived_ < number) WakeWorkers();
    }
    return OkStatus();
  }

  // Wakes the workers whose stripes have arrived and, if nobody is reading the ring, the next
  // reader.
  void WakeWorkers() {
    const auto lock = LockBriefly(mutex_);
    Worker* next_reader = nullptr;
    for (Worker& worker : workers_) {
      if (worker.awaited == 0) continue;
      if (worker.awaited <= arrived_ || failed_) {
        worker.woken.notify_one();
      } else if (next_reader == nullptr || worker.awaited < next_reader->awaited) {
        next_reader = &worker;
      }
    }
    if (next_reader != nullptr && !reading_) next_reader->woken.notify_one();
  }

  // Calls the monitor if that is due. Only for worker 0.
  void Watch() {
    if (!transfer_.monitor || failed_ || Clock::now() - watched_ < kPollInterval) return;
    watched_ = Clock::now();
    if (const std::uint64_t done = done_; done < size_) {
      Guard([&] { return transfer_.monitor(done); });
    }
  }

  // Makes the first failure, or exception, that of the transfer.
  void Guard(const auto& step) {
    Status status = Stopped();
    std::exception_ptr thrown;
    try {
      status = step();
    } catch (...) {
      thrown = std::current_exception();
    }
    if (status.ok()) return;
    {
      const auto lock = LockBriefly(mutex_);
      if (thrown && !thrown_) thrown_ = thrown;
      status_.Update(status);
      failed_ = true;
    }
    WakeWorkers();
  }

  static Status Stopped() { return {Reason::kCancelled, "stopped"}; }

  // These three belong to Run's caller, so only workers that are counted in working_ may use them.
  Session& session_;
  RingClient& ring_;
  const Transfer& transfer_;
  const std::uint64_t size_;
  const Geometry geometry_;
  std::vector<Worker> workers_;
  Clock::time_point watched_ = Clock::now();
  std::atomic<std::uint64_t> next_ = 0;
  std::atomic<std::uint64_t> done_ = 0;
  std::atomic<std::uint64_t> arrived_ = 0;
  std::atomic<bool> reading_ = false;

  std::mutex mutex_;  // Guards posting, and changes of what follows.
  std::atomic<int> working_ = 0;
  std::atomic<bool> failed_ = false;
  std::uint64_t posted_ = 0;
  Status status_;
  std::exception_ptr thrown_;
};

}  // namespace

std::uint64_t StagingFor(std::uint64_t size) {
  const auto [workers, depth, stripe_bytes] = GeometryFor(size, ring::kMaxStagingBytes);
  return std::max(std::bit_ceil(stripe_bytes * workers * depth), RingPool::kSmallestStaging);
}

Status MoveStripes(Session& session, RingClient& ring, const Transfer& transfer) {
  const Geometry geometry = GeometryFor(transfer.size, ring.staging().size());
  if (transfer.size > geometry.stripe_bytes) {
    return std::make_shared<Pipeline>(session, ring, transfer, geometry)->Run();
  }
  const MutableBytes slot = ring.staging().first(transfer.size);
  if (transfer.is_upload) RETURN_IF_ERROR(FillSlot(transfer, 0, slot));
  RETURN_IF_ERROR(MoveOneStripe(session, ring, transfer, 0));
  if (!transfer.is_upload) EmptySlot(transfer, 0, slot);
  return OkStatus();
}

Status MoveOneStripe(Session& session, RingClient& ring, const Transfer& transfer,
                     std::uint64_t pinned_offset) {
  ring.Post(ring::Kind::kStripe, std::uint64_t{0}, transfer.size, pinned_offset);
  ring.Wake();
  const auto check_stop = [&transfer] { return PollMonitor(transfer); };
  return ring.Receive({session.timeout(), check_stop}).status();
}

}  // namespace gpumemd::core
