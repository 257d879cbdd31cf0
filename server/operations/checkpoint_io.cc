#include "server/operations/checkpoint_io.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>

#include "common/status.h"
#include "server/operations/file_task.h"
#include "server/sync/parallel.h"

namespace gpumemd::server {
namespace {

// Cached files need this many to fill the bus. They are fewer than the staging slots for files, so
// that a load from a disk that hangs leaves some.
constexpr int kReaders = 14;
constexpr std::uint64_t kChunkBytes = StagingPool::kSlotBytes;
// A reader goes through this much in order, so that the kernel reads ahead for it in large pieces.
constexpr std::uint64_t kStripeBytes = 32 * kMiB;
// If no slot for files comes free in this time, disks that hang have them.
constexpr std::chrono::milliseconds kSlotTimeout(500);

// The memory of a pass. The call owns it, and readers hold it only while they use it. Thread-safe.
class Target {
 public:
  // `pipeline` is null for host memory.
  Target(View view, std::unique_ptr<StagingPipeline> pipeline)
      : view_(std::move(view)), pipeline_(std::move(pipeline)) {}

  const View& view() const { return view_; }

  // Returns once only this copy of the reader's is left. Readers that ran further ahead of the bus
  // would push their slots out of the CPUs' caches, which costs 7%.
  absl::Status Send(int reader, std::shared_ptr<StagingPool::Slot> from, std::uint64_t offset,
                    std::uint64_t size) {
    std::unique_lock lock(mutex_);
    RETURN_IF_ERROR(pipeline_->Send(*from, view_.data() + offset, size));
    const auto previous = std::exchange(last_sent_.at(reader), from->in_use_until);
    lock.unlock();
    from = nullptr;
    return previous ? Await(*previous) : absl::OkStatus();
  }

  // Returns when the bytes are there.
  absl::Status Fetch(std::uint64_t offset, StagingPool::Slot& to, std::uint64_t size) {
    std::unique_lock lock(mutex_);
    RETURN_IF_ERROR(pipeline_->Fetch(view_.data() + offset, to, size));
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
  std::array<std::shared_ptr<Event>, kReaders> last_sent_;
};

// What the readers of one pass share. Each has its own buffer.
class Readers {
 public:
  using Step = absl::Status (Readers::*)(int reader, std::uint64_t offset, std::uint64_t size,
                                         Interrupt stop);

  Readers(Caller& caller, const CheckpointPass& pass, const std::shared_ptr<Target>& target)
      : checkpoint_(pass.checkpoint),
        done_(pass.done),
        transferred_(caller.lease().tenant().transferred(Transfer::kLoad)),
        staging_(pass.memory.device().is_cpu() ? nullptr : caller.engine().staging()),
        target_(target) {}

  bool differs() const { return differs_; }

  // Takes `step` for each chunk of the image, until one differs.
  absl::Status Run(Step step, Interrupt interrupt) {
    const std::uint64_t total = checkpoint_->image_bytes();
    const auto read = [&](int reader, std::uint64_t stripe, Interrupt stop) -> absl::Status {
      const std::uint64_t end = std::min((stripe + 1) * kStripeBytes, total);
      for (std::uint64_t offset = stripe * kStripeBytes; offset < end && !differs_;
           offset += kChunkBytes) {
        const std::uint64_t size = std::min(kChunkBytes, end - offset);
        RETURN_IF_ERROR(stop());
        RETURN_IF_ERROR((this->*step)(reader, offset, size, stop));
        *done_ += size;
        transferred_ += size;
      }
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(
        InParallel(kReaders, RoundUp(total, kStripeBytes) / kStripeBytes, read, interrupt));
    return checkpoint_->ExpectUnchanged();
  }

  // Host storage is read into directly, and a GPU's through staging slots.
  absl::Status Fill(int reader, std::uint64_t offset, std::uint64_t size, Interrupt stop) {
    if (!staging_) {
      ASSIGN_OR_RETURN(const auto target, HoldTarget(stop));
      return checkpoint_->Read(offset, {target->view().data() + offset, size});
    }
    std::vector<std::byte>& buffer = buffers_.at(reader);
    auto slot = staging_->TakeForFile(buffer.empty() ? kSlotTimeout : std::chrono::milliseconds(0));
    if (slot) {
      RETURN_IF_ERROR(checkpoint_->Read(offset, {slot->data, size}));
    } else {
      buffer.resize(size);
      RETURN_IF_ERROR(checkpoint_->Read(offset, buffer));
      ASSIGN_OR_RETURN(slot, staging_->Take(stop));
      std::memcpy(slot->data, buffer.data(), size);
    }
    ASSIGN_OR_RETURN(const auto target, HoldTarget(stop));
    return target->Send(reader, std::move(slot), offset, size);
  }

  absl::Status Compare(int reader, std::uint64_t offset, std::uint64_t size, Interrupt stop) {
    std::vector<std::byte>& buffer = buffers_.at(reader);
    buffer.resize(size);
    RETURN_IF_ERROR(checkpoint_->Read(offset, buffer));
    ASSIGN_OR_RETURN(const auto target, HoldTarget(stop));
    const std::byte* held = target->view().data() + offset;
    std::shared_ptr<StagingPool::Slot> slot;
    if (staging_) {
      ASSIGN_OR_RETURN(slot, staging_->Take(stop));
      RETURN_IF_ERROR(target->Fetch(offset, *slot, size));
      held = slot->data;
    }
    if (std::memcmp(held, buffer.data(), size) != 0) differs_ = true;
    return absl::OkStatus();
  }

 private:
  // Waits for the memory's zeroing, during which the first chunks are read.
  absl::StatusOr<std::shared_ptr<Target>> HoldTarget(Interrupt stop) const {
    std::shared_ptr<Target> target = target_.lock();
    if (!target) return Error(Reason::kCancelled, "the load was given up");
    RETURN_IF_ERROR(Await(target->view().storage()->zeroed(), stop));
    return target;
  }

  const std::shared_ptr<const format::Checkpoint> checkpoint_;
  const std::shared_ptr<ByteCounter> done_;
  ByteCounter& transferred_;
  const std::shared_ptr<StagingPool> staging_;  // Null for host memory.
  const std::weak_ptr<Target> target_;
  std::array<std::vector<std::byte>, kReaders> buffers_;
  std::atomic<bool> differs_ = false;
};

// Returns whether a chunk differed.
absl::StatusOr<bool> RunPass(Caller& caller, const CheckpointPass& pass, Readers::Step step,
                             Interrupt interrupt) {
  std::unique_ptr<StagingPipeline> pipeline;
  if (Device& device = pass.memory.device(); !device.is_cpu()) {
    ASSIGN_OR_RETURN(pipeline, StagingPipeline::Open(device));
  }
  const auto target = std::make_shared<Target>(pass.memory, std::move(pipeline));
  const auto readers = std::make_shared<Readers>(caller, pass, target);
  RETURN_IF_ERROR(RunFileTask(caller, std::bind_front(&Readers::Run, readers, step), interrupt));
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

}  // namespace gpumemd::server
