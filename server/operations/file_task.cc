#include "server/operations/file_task.h"

#include <condition_variable>
#include <mutex>
#include <optional>

#include "common/status.h"

namespace gpumemd::server {
namespace {

constexpr std::uint64_t kMaxStuckLoads = 16;
// Enough for a task that is not stuck to stop.
constexpr std::chrono::milliseconds kTimeToStop(200);

struct TaskState {
  ErrorLatch stop;

  std::mutex mutex;  // Guards what follows.
  std::condition_variable ended;
  std::optional<absl::Status> result;
  bool counted_as_stuck = false;
};

}  // namespace

absl::Status RunFileTask(Caller& caller, std::function<absl::Status(Interrupt)> task,
                         Interrupt interrupt) {
  BoundedCounter& stuck = caller.lease().tenant().stuck_loads;
  if (stuck.count() >= kMaxStuckLoads) {
    return LimitReached("tenant", kMaxStuckLoads, "abandoned loads whose disk has not answered");
  }
  const auto state = std::make_shared<TaskState>();
  absl::Status status =
      caller.engine().executor().Run([state, &stuck, task = std::move(task)]() mutable {
        absl::Status result = state->stop.status();
        if (result.ok()) result = task([&state] { return state->stop.status(); });
        task = nullptr;
        const std::lock_guard lock(state->mutex);
        state->result = std::move(result);
        if (state->counted_as_stuck) stuck.Remove();
        state->ended.notify_one();
      });

  const auto has_ended = [&state] { return state->result.has_value(); };
  std::unique_lock lock(state->mutex);
  if (status.ok()) status = WaitUntil(state->ended, lock, interrupt, has_ended);
  if (status.ok()) return *state->result;
  state->stop.Update(status);
  if (!state->ended.wait_for(lock, kTimeToStop, has_ended)) {
    state->counted_as_stuck = stuck.Add(UINT64_MAX);
  }
  return status;
}

}  // namespace gpumemd::server
