#include "server/operations/checkpoint_io.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>

#include "common/status.h"
#include "server/operations/file_task.h"
#include "server/sync/parallel.h"
#include "server/transfer/staging_pipeline.h"

namespace gpumemd::server {
namespace {

// It takes this many readers of cached files to fill the bus. There are more staging slots for
// files than this, so that a load from a disk that hangs leaves some to others.
constexpr int kReaders = 14;
// S3 gives about 90 MB/s on each connection. Those beyond kReaders take no slot for files.
constexpr int kRemoteReaders = 32;
constexpr std::uint64_t kChunkBytes = StagingPool::kSlotBytes;
// A reader goes through this much in order, so that the kernel reads ahead for it in large pieces.
constexpr std::uint64_t kStripeBytes = 32 * kMiB;
// If no slot for files comes free in this time, reads from disks that hang are holding them all.
constexpr std::chrono::milliseconds kSlotTimeout(500);

// The memory of a pass. The call owns it, and readers hold it only while they use it. Thread-safe.
class Target {
 public:
  // `pipeline` is null for host memory.
  Target(View view, std::unique_ptr<StagingPipeline> pipeline)
      : view_(std::move(view)), pipeline_(std::move(pipeline)) {}

  const View& view() const { return view_; }

  // Queues a copy, and waits for the reader's previous one. Readers that ran further ahead of the
  // bus would push their slots out of the CPUs' caches, which costs 7%.
  absl::Status Send(int reader, std::shared_ptr<StagingPool::Slot> from, std::uint64_t offset,
                    std::uint64_t size) {
    std::unique_lock lock(mutex_);
    RETURN_IF_ERROR(pipeline_->Send(*from, view_.address() + offset, size));
    const auto previous = std::exchange(last_sent_.at(reader), from->in_use_until);
    lock.unlock();
    from = nullptr;
    return previous ? Await(*previous) : absl::OkStatus();
  }

  // Returns once all of the reader's copies are done.
  absl::Status AwaitSent(int reader) {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Event> last = last_sent_.at(reader);
    lock.unlock();
    return last ? Await(*last) : absl::OkStatus();
  }

  // Returns when the bytes are there.
  absl::Status Fetch(std::uint64_t offset, StagingPool::Slot& to, std::uint64_t size) {
    std::unique_lock lock(mutex_);
    RETURN_IF_ERROR(pipeline_->Fetch(view_.address() + offset, to, size));
    lock.unlock();
    return Await(*to.in_use_until);
  }

  absl::Status Drain() {
    const std::lock_guard lock(mutex_);
    return pipeline_ ? pipeline_->Drain() : absl::OkStatus();
  }

 private:
  const View view_;

  std::mutex mutex_;                           // Guards what follows.
  std::unique_ptr<StagingPipeline> pipeline_;  // Drained before `view_` lets go.
  std::array<std::shared_ptr<Event>, kRemoteReaders> last_sent_;
};

// What the readers of one pass share. Each has its own buffer.
class Readers {
 public:
  // A part of a stripe, of at most kChunkBytes.
  struct Piece {
    int reader;
    format::FileReader* file;  // As for Image::Read.
    std::uint64_t offset;
    std::uint64_t size;
  };
  using Step = absl::Status (Readers::*)(const Piece& piece, Interrupt stop);

  Readers(Caller& caller, const CheckpointPass& pass, const std::shared_ptr<Target>& target)
      : checkpoint_(pass.checkpoint),
        image_(checkpoint_->image()),
        ranges_(pass.ranges),
        done_(pass.done),
        session_(pass.session),
        on_filled_(pass.on_filled),
        transferred_(caller.lease().tenant().transferred(Transfer::kLoad)),
        staging_(pass.memory.device().is_cpu() ? nullptr : caller.engine().staging()),
        target_(target) {}

  bool differs() const { return differs_; }

  // Calls `step` for each piece of the ranges. Stops early if Compare finds a difference.
  absl::Status Run(Step step, Interrupt interrupt) {
    const auto [readers, stripe_bytes] = ChooseTeam();
    const std::vector<format::Image::Stripe> stripes = image_.PlanStripes(ranges_, stripe_bytes);
    const auto read = [&](int reader, std::uint64_t stripe, Interrupt stop) {
      return ReadStripe(reader, stripes[stripe], step, stop);
    };
    RETURN_IF_ERROR(InTeam(readers, stripes.size(), read, interrupt));
    return checkpoint_->ExpectUnchanged();
  }

  absl::Status Verify(Interrupt interrupt) {
    const std::vector<const format::File*> files = image_.files();
    const auto verify = [&](int, std::uint64_t index, Interrupt stop) -> absl::Status {
      return image_.Verify(*files[index], [&](ByteRange range, format::Verifier& verifier) {
        absl::Status status;
        for (; range.begin < range.end && status.ok(); range.begin += kChunkBytes) {
          status = WithMemory(range.begin, std::min(kChunkBytes, range.end - range.begin), stop,
                              [&verifier](Bytes bytes) { verifier.Update(bytes); });
          status.Update(stop());
        }
        return FromAbseil(status);
      });
    };
    return InTeam(kReaders, files.size(), verify, interrupt);
  }

  // Host storage is read into directly, and a GPU's through staging slots.
  absl::Status Fill(const Piece& piece, Interrupt stop) {
    RETURN_IF_ERROR(staging_ ? FillThroughSlot(piece, stop) : FillDirectly(piece, stop));
    if (!on_filled_) return absl::OkStatus();
    ASSIGN_OR_RETURN(const auto target, HoldTarget(stop));
    RETURN_IF_ERROR(target->AwaitSent(piece.reader));
    on_filled_({piece.offset, piece.offset + piece.size});
    return absl::OkStatus();
  }

  absl::Status Compare(const Piece& piece, Interrupt stop) {
    std::vector<std::byte>& buffer = buffers_.at(piece.reader);
    buffer.resize(piece.size);
    RETURN_IF_ERROR(image_.Read(piece.offset, buffer, piece.file));
    return WithMemory(piece.offset, piece.size, stop, [&](Bytes held) {
      if (std::memcmp(held.data(), buffer.data(), held.size()) != 0) differs_ = true;
    });
  }

 private:
  // How many readers, and how long their stripes are.
  std::pair<int, std::uint64_t> ChooseTeam() const {
    if (!session_) return {kReaders, kStripeBytes};
    // While other daemons are reading this load, only an eighth of it is in flight at a time. They
    // take the chunks in order, and what they have not taken is lost if this daemon dies.
    const std::uint64_t in_flight = image_.size() / (on_filled_ ? 8 : 1);
    const std::uint64_t stripe_bytes =
        std::clamp(RoundUp(in_flight / kRemoteReaders, kChunkBytes), kChunkBytes, kStripeBytes);
    const std::uint64_t readers = RoundUp(in_flight, stripe_bytes) / stripe_bytes;
    return {std::clamp<std::uint64_t>(readers, 2, kRemoteReaders), stripe_bytes};
  }

  // As InParallel, and the first failure also ends the requests that others are waiting for.
  absl::Status InTeam(int threads, std::uint64_t count,
                      absl::FunctionRef<absl::Status(int, std::uint64_t, Interrupt)> step,
                      Interrupt interrupt) {
    ErrorLatch first;
    const auto run = [&](int thread, std::uint64_t index, Interrupt stop) {
      first.Update(step(thread, index, stop));
      if (session_) session_->Cancel(first.status());
      return first.status();
    };
    return InParallel(threads, count, run, interrupt);
  }

  absl::Status ReadStripe(int reader, const format::Image::Stripe& stripe, Step step,
                          Interrupt stop) {
    const std::unique_ptr<format::FileReader> file = stripe.OpenReader();
    for (const ByteRange& range : stripe.ranges) {
      for (std::uint64_t offset = range.begin; offset < range.end && !differs_;
           offset += kChunkBytes) {
        const std::uint64_t size = std::min(kChunkBytes, range.end - offset);
        RETURN_IF_ERROR(stop());
        RETURN_IF_ERROR((this->*step)({reader, file.get(), offset, size}, stop));
        *done_ += size;
        transferred_ += size;
      }
    }
    return absl::OkStatus();
  }

  absl::Status FillDirectly(const Piece& piece, Interrupt stop) {
    ASSIGN_OR_RETURN(const auto target, HoldTarget(stop));
    return image_.Read(piece.offset, {target->view().address().host() + piece.offset, piece.size},
                       piece.file);
  }

  absl::Status FillThroughSlot(const Piece& piece, Interrupt stop) {
    std::vector<std::byte>& buffer = buffers_.at(piece.reader);
    const auto timeout = buffer.empty() && !session_ ? kSlotTimeout : std::chrono::milliseconds(0);
    auto slot = piece.reader < kReaders ? staging_->TakeForFile(timeout) : nullptr;
    if (slot) {
      RETURN_IF_ERROR(image_.Read(piece.offset, {slot->data(), piece.size}, piece.file));
    } else {
      buffer.resize(piece.size);
      RETURN_IF_ERROR(image_.Read(piece.offset, buffer, piece.file));
      ASSIGN_OR_RETURN(slot, staging_->Take(stop));
      std::memcpy(slot->data(), buffer.data(), piece.size);
    }
    ASSIGN_OR_RETURN(const auto target, HoldTarget(stop));
    return target->Send(piece.reader, std::move(slot), piece.offset, piece.size);
  }

  // Calls `use` with a range of the memory, of at most kChunkBytes, in a form that the CPU can
  // read.
  absl::Status WithMemory(std::uint64_t offset, std::uint64_t size, Interrupt stop,
                          absl::FunctionRef<void(Bytes)> use) {
    ASSIGN_OR_RETURN(const auto target, HoldTarget(stop));
    std::shared_ptr<StagingPool::Slot> slot;
    if (staging_) {
      ASSIGN_OR_RETURN(slot, staging_->Take(stop));
      RETURN_IF_ERROR(target->Fetch(offset, *slot, size));
    }
    use({slot ? slot->data() : target->view().address().host() + offset, size});
    return absl::OkStatus();
  }

  // Waits for the memory's zeroing, during which the first chunks are read.
  absl::StatusOr<std::shared_ptr<Target>> HoldTarget(Interrupt stop) const {
    std::shared_ptr<Target> target = target_.lock();
    if (!target) return Error(Reason::kCancelled, "the load was given up");
    RETURN_IF_ERROR(Await(target->view().storage()->zeroed(), stop));
    return target;
  }

  const std::shared_ptr<const format::Checkpoint> checkpoint_;
  const format::Image& image_;
  const std::vector<ByteRange> ranges_;
  const std::shared_ptr<ByteCounter> done_;
  const std::shared_ptr<HttpSession> session_;
  const std::function<void(ByteRange)> on_filled_;
  ByteCounter& transferred_;
  const std::shared_ptr<StagingPool> staging_;  // Null for host memory.
  const std::weak_ptr<Target> target_;
  std::array<std::vector<std::byte>, kRemoteReaders> buffers_;
  std::atomic<bool> differs_ = false;
};

// Returns whether a chunk differed. Without a step, it verifies.
absl::StatusOr<bool> RunPass(Caller& caller, const CheckpointPass& pass, Readers::Step step,
                             Interrupt interrupt) {
  std::unique_ptr<StagingPipeline> pipeline;
  if (Device& device = pass.memory.device(); !device.is_cpu()) {
    ASSIGN_OR_RETURN(pipeline, StagingPipeline::Open(device));
  }
  const auto target = std::make_shared<Target>(pass.memory, std::move(pipeline));
  const auto readers = std::make_shared<Readers>(caller, pass, target);
  const auto run = [readers, step](Interrupt stop) {
    return step != nullptr ? readers->Run(step, stop) : readers->Verify(stop);
  };
  RETURN_IF_ERROR(RunFileTask(caller, run, interrupt));
  RETURN_IF_ERROR(target->Drain());
  return readers->differs();
}

}  // namespace

absl::Status ReadIntoMemory(Caller& caller, const CheckpointPass& pass, Interrupt interrupt) {
  return RunPass(caller, pass, &Readers::Fill, interrupt).status();
}

absl::StatusOr<bool> EqualsMemory(Caller& caller, const CheckpointPass& pass, Interrupt interrupt) {
  ASSIGN_OR_RETURN(const bool differs, RunPass(caller, pass, &Readers::Compare, interrupt));
  return !differs;
}

absl::Status VerifyChecksums(Caller& caller, const CheckpointPass& pass, Interrupt interrupt) {
  return RunPass(caller, pass, nullptr, interrupt).status();
}

}  // namespace gpumemd::server
