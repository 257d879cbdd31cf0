#include "client/cpp/drops.h"

#include <algorithm>
#include <utility>

#include "client/cpp/connection.h"

namespace gpumemd::internal {
namespace {

// What this thread is collecting, if anything. Destructors take no argument that could say.
struct Collection {
  const Drops* owner;
  std::vector<v1::Operation> drops;
};
thread_local Collection* collection = nullptr;

}  // namespace

void Drops::Add(v1::Operation release, const Lease& owner) {
  if (!connection_.CheckUsable().ok() || &owner != &connection_.lease()) return;
  Group([&] { collection->drops.push_back(std::move(release)); });
}

void Drops::Group(absl::FunctionRef<void()> body) {
  if (collection != nullptr && collection->owner == this) {
    body();
    return;
  }
  Collection own{this};
  Collection* const outer = std::exchange(collection, &own);
  body();
  collection = outer;
  if (own.drops.empty()) return;
  if (unanswered_) {
    Keep(own.drops);  // Destructors do not each wait for a daemon that has just failed to answer.
  } else {
    Send(std::move(own.drops));
  }
}

bool Drops::overdue() {
  const std::lock_guard lock(mutex_);
  return unanswered_ || !unsent_.empty();
}

void Drops::Clear() {
  const std::lock_guard lock(mutex_);
  unsent_.clear();
  unanswered_ = false;
}

void Drops::Send(std::vector<v1::Operation> drops) {
  {
    const std::lock_guard lock(mutex_);
    drops.insert(drops.end(), unsent_.begin(), unsent_.end());
    unsent_.clear();
  }
  do {
    const std::size_t count =
        std::min<std::size_t>(drops.size(), connection_.info().limits.batch_operations);
    const auto first = drops.end() - static_cast<std::ptrdiff_t>(count);
    v1::BatchRequest request;
    request.mutable_operations()->Add(first, drops.end());
    v1::BatchResponse response;
    const absl::Status status = connection_.CallBriefly(request, response);
    const Reason reason = ReasonOf(status);
    unanswered_ = reason == Reason::kUnreachable || reason == Reason::kTimeout;
    // Unless the lease has gone, whatever refused them may pass: a limit, or a stale token.
    if (!status.ok() && !MeansLeaseGone(reason)) break;
    // One that fails was made just as the lease was replaced. Those after it were not tried.
    drops.erase(first, response.has_failure() ? first + response.results_size() + 1 : drops.end());
  } while (!drops.empty());
  Keep(drops);
}

void Drops::Keep(const std::vector<v1::Operation>& drops) {
  const std::lock_guard lock(mutex_);
  unsent_.insert(unsent_.end(), drops.begin(), drops.end());
}

}  // namespace gpumemd::internal
