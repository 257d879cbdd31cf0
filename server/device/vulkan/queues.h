#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "server/device/vulkan/context.h"
#include "server/device/vulkan/pipelines.h"

namespace gpumemd::server::vulkan {

// A command buffer with a pool and a fence of its own, so that any thread can use it.
struct Commands {
  explicit Commands(const std::shared_ptr<Context>& context) : pool(context), fence(context) {}

  Object<VkCommandPool, &Instance::DestroyCommandPool> pool;
  Object<VkFence, &Instance::DestroyFence> fence;
  VkCommandBuffer buffer = nullptr;
};

// A context's few queues, which any number of streams share. Thread-safe.
class Queues {
 public:
  // A submission, by its queue and its number there. Number 0 has always finished.
  struct Point {
    std::size_t queue = 0;
    std::uint64_t number = 0;
  };

  Queues(std::shared_ptr<Context> context, std::shared_ptr<const Pipelines> pipelines);
  Queues(const Queues&) = delete;
  Queues& operator=(const Queues&) = delete;
  ~Queues();

  const std::shared_ptr<Context>& context() const { return context_; }
  // They are here to outlive all that was submitted.
  const Pipelines& pipelines() const { return *pipelines_; }

  // Empty, and ready to be recorded.
  absl::StatusOr<std::unique_ptr<Commands>> Begin();
  // Goes to the queue of `after` unless that has finished, and otherwise to the least busy one.
  absl::StatusOr<Point> Submit(std::unique_ptr<Commands> commands, Point after);
  // After an error, nothing of that queue is still running.
  absl::StatusOr<bool> Finished(Point point);
  // Does not ask the device.
  bool KnownFinished(Point point) const { return queues_[point.queue].finished >= point.number; }

 private:
  struct Queue {
    std::atomic<std::uint64_t> submitted = 0;
    std::atomic<std::uint64_t> finished = 0;

    std::mutex mutex;  // Guards what follows, and the changes of those two.
    VkQueue handle = nullptr;
    std::deque<std::unique_ptr<Commands>> running;
  };

  absl::StatusOr<std::unique_ptr<Commands>> Create() const;
  std::size_t LeastBusy() const;
  void Recycle(std::unique_ptr<Commands> commands);

  const std::shared_ptr<Context> context_;
  const std::shared_ptr<const Pipelines> pipelines_;
  std::vector<Queue> queues_;

  std::mutex mutex_;  // Guards what follows.
  std::vector<std::unique_ptr<Commands>> idle_;
};

}  // namespace gpumemd::server::vulkan
