#include "client/cpp/session/release_queue.h"

#include <algorithm>
#include <utility>

#include "client/cpp/session/connection.h"
#include "client/cpp/session/transport.h"
#include "common/base/sleep.h"

namespace gpumemd::internal {
namespace {

// The releases that this thread is collecting for a Group. It is thread-local because they come
// from destructors, which take no arguments.
struct Collection {
  const ReleaseQueue* owner;
  std::vector<v1::Operation> releases;
};
thread_local Collection* collection = nullptr;

}  // namespace

void ReleaseQueue::Add(v1::Operation release, const Lease& owner) {
  if (!connection_.CheckUsable().ok() || &owner != &connection_.lease()) return;
  Group([&] { collection->releases.push_back(std::move(release)); });
}

void ReleaseQueue::Group(absl::FunctionRef<void()> body) {
  if (collection != nullptr && collection->owner == this) {
    body();
    return;
  }
  Collection own{this};
  Collection* const outer = std::exchange(collection, &own);
  body();
  collection = outer;
  if (own.releases.empty()) return;
  if (unanswered_) {
    // Destructors do not each wait for a daemon that has just failed to answer.
    AddToBacklog(std::move(own.releases));
  } else {
    Send(std::move(own.releases));
  }
}

void ReleaseQueue::Defer(v1::Operation cleanup, const Lease& owner) {
  if (!connection_.CheckUsable().ok() || &owner != &connection_.lease()) return;
  AddToBacklog({std::move(cleanup)});
}

void ReleaseQueue::Flush(const std::stop_token& stop) {
  SendBacklog(connection_.brief_timeout(), stop);
}

void ReleaseQueue::Clear() {
  const std::lock_guard lock(mutex_);
  backlog_.clear();
  has_backlog_ = false;
  unanswered_ = false;
}

void ReleaseQueue::Close() {
  std::jthread retrier;  // Joined after the lock is released.
  const std::lock_guard lock(mutex_);
  closed_ = true;
  retrier = std::move(retrier_);
}

std::optional<int> ReleaseQueue::Settled(const absl::Status& status,
                                         const v1::BatchRequest& request,
                                         const v1::BatchResponse& response) {
  const Reason reason = ReasonOf(status);
  unanswered_ = reason == Reason::kUnreachable || reason == Reason::kTimeout;
  // Retry unless the lease has gone, as any other cause may be temporary: a limit, or a stale
  // token.
  if (!status.ok() && !MeansLeaseGone(reason)) return std::nullopt;
  if (!response.has_failure()) return request.operations_size();
  // A release fails only if its object was made just as the lease was replaced, so it is settled
  // too. Those after it were not tried.
  return response.results_size() + 1;
}

void ReleaseQueue::Send(std::vector<v1::Operation> releases) {
  while (!releases.empty()) {
    const std::size_t count =
        std::min<std::size_t>(releases.size(), connection_.info().limits.batch_operations);
    const auto first = releases.end() - static_cast<std::ptrdiff_t>(count);
    v1::BatchRequest request;
    request.mutable_operations()->Add(first, releases.end());
    v1::BatchResponse response;
    const absl::Status status = connection_.calls().TryReleases(request, response);
    const std::optional<int> settled = Settled(status, request, response);
    if (!settled) {
      AddToBacklog(std::move(releases));
      return;
    }
    releases.erase(first, first + *settled);
  }
}

bool ReleaseQueue::SendBacklog(std::optional<std::chrono::milliseconds> timeout,
                               const std::stop_token& stop) {
  // They fit a Unix socket's buffer, so that the call can be cancelled while the daemon is paused.
  constexpr std::size_t kMostAtOnce = 1024;
  const std::size_t most =
      std::min<std::size_t>(kMostAtOnce, connection_.info().limits.batch_operations);
  std::unique_lock lock(mutex_);
  const std::uint64_t last = arrivals_;
  do {
    v1::BatchRequest request;
    std::vector<std::uint64_t> sent;
    for (auto release = backlog_.begin(); release != backlog_.end() && sent.size() < most;
         ++release) {
      sent.push_back(release->first);
      *request.add_operations() = release->second;
    }
    lock.unlock();
    v1::BatchResponse response;
    const absl::Status status = connection_.calls().TryCleanup(request, response, timeout, stop);
    const std::optional<int> settled = Settled(status, request, response);
    if (!settled) return false;
    lock.lock();
    for (int i = 0; i < *settled; ++i) backlog_.erase(sent.at(i));
    has_backlog_ = !backlog_.empty();
  } while (has_backlog_ && backlog_.begin()->first <= last);
  return true;
}

void ReleaseQueue::AddToBacklog(std::vector<v1::Operation> releases) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  for (v1::Operation& release : releases) backlog_.emplace(++arrivals_, std::move(release));
  has_backlog_ = true;
  backlog_grew_.notify_one();
  if (retrier_.joinable()) return;
  auto retrier = StartThread([this](const std::stop_token& stop) { RetryUntil(stop); });
  if (retrier.ok()) retrier_ = *std::move(retrier);  // Or else the next call sends them.
}

void ReleaseQueue::RetryUntil(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kShortestPause(20);
  constexpr std::chrono::milliseconds kLongestPause(1000);
  // A Unix socket loses nothing, and repeats would fill its buffer while the daemon is paused.
  std::optional<std::chrono::milliseconds> timeout;
  if (!connection_.address().is_unix()) timeout = connection_.brief_timeout();

  for (auto pause = kShortestPause; !stop.stop_requested();) {
    {
      std::unique_lock lock(mutex_);
      if (!backlog_grew_.wait(lock, stop, [this] { return !backlog_.empty(); })) return;
    }
    if (SendBacklog(timeout, stop)) {
      pause = kShortestPause;
    } else if (SleepUnlessStopped(pause, stop)) {
      pause = std::min(2 * pause, kLongestPause);
      connection_.transport().AwaitChannel();
    }
  }
}

}  // namespace gpumemd::internal
