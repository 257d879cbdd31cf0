#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "server/device/vulkan/commands.h"
#include "server/device/vulkan/receipts.h"

namespace gpumemd::server::vulkan {

// A context's few queues, which any number of streams share. Thread-safe.
class Queues {
 public:
  // A submission, by its queue and its number there. Number 0 has always finished.
  struct Point {
    std::size_t queue = 0;
    std::uint64_t number = 0;
  };

  static absl::StatusOr<std::shared_ptr<Queues>> Create(const std::shared_ptr<Context>& context,
                                                        std::uint32_t memory_type);
  Queues(const Queues&) = delete;
  Queues& operator=(const Queues&) = delete;
  ~Queues();

  const std::shared_ptr<Context>& context() const { return context_; }

  // Empty commands: for the queue of `after` unless that has finished, else for the least busy one.
  absl::StatusOr<std::unique_ptr<Commands>> Begin(Point after);
  absl::StatusOr<Point> Submit(std::unique_ptr<Commands> commands);
  // False also while another thread is asking. After an error, nothing of that queue is still
  // running.
  absl::StatusOr<bool> Finished(Point point);
  // Fails if the device is lost, even if it has no work.
  absl::Status CheckDevice() const;
  // Does not ask the device.
  bool KnownFinished(Point point) const { return queues_[point.queue].finished >= point.number; }

 private:
  struct Submission {
    std::unique_ptr<Commands> commands;
    std::uint32_t receipt;
  };

  struct Queue {
    std::atomic<std::uint64_t> submitted = 0;
    std::atomic<std::uint64_t> finished = 0;

    std::mutex polling;  // Held by whoever examines and removes the oldest submission.

    std::mutex mutex;  // Guards what follows, and changes to the two counters.
    VkQueue handle = nullptr;
    std::deque<Submission> running;
  };

  Queues(std::shared_ptr<Context> context, std::shared_ptr<const Pipelines> pipelines,
         std::unique_ptr<Receipts> receipts);

  absl::StatusOr<bool> HasRun(const Submission& submission) const;
  std::size_t LeastBusy() const;
  void Recycle(std::unique_ptr<Commands> commands);

  const std::shared_ptr<Context> context_;
  const std::shared_ptr<const Pipelines> pipelines_;
  const std::unique_ptr<Receipts> receipts_;  // Null if the driver needs none.
  std::vector<Queue> queues_;
  Object<VkFence, &Instance::DestroyFence> signalled_;  // Is never reset.

  std::mutex mutex_;  // Guards what follows.
  std::vector<std::unique_ptr<Commands>> idle_;
};

}  // namespace gpumemd::server::vulkan
