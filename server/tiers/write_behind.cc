#include "server/tiers/write_behind.h"

#include <algorithm>

#include "common/status.h"
#include "server/log/log.h"
#include "server/tiers/disk_tier.h"

namespace gpumemd::server {
namespace {

// After a failure, such as a full disk.
constexpr std::chrono::seconds kWriteRetryDelay(60);
// Within the time that the daemon has to shut down.
constexpr std::chrono::seconds kDrainTime(2);

bool NeedsDiskCopy(const Bundle& bundle) {
  return !bundle.transient && !bundle.disk && (bundle.resident() || bundle.host);
}

// Whether its only copy would go with the daemon.
bool WouldBeLost(const Bundle& bundle) {
  return NeedsDiskCopy(bundle) && !bundle.can_be_loaded_again();
}

}  // namespace

absl::Status WriteBehind::Start() {
  if (context_.store == nullptr) return absl::OkStatus();
  for (const BundleTable::Key& key : context_.bundles.KeysWhere(NeedsDiskCopy)) Add(key);
  ASSIGN_OR_RETURN(writer_, StartThread(std::bind_front(&WriteBehind::Run, this)));
  return absl::OkStatus();
}

void WriteBehind::Stop() {
  if (!writer_.joinable()) return;
  stopping_ = true;
  const auto deadline = Clock::now() + kDrainTime;
  while (!context_.bundles.KeysWhere(WouldBeLost).empty() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  writer_ = {};
  for (const auto& [tenant, name] : context_.bundles.KeysWhere(WouldBeLost)) {
    Log(Level::kWarning, "stopping before {} of tenant {} is on disk", Quote(name), Quote(tenant));
  }
}

void WriteBehind::Schedule(const BundleTable::Key& key, Clock::duration delay) {
  if (context_.store == nullptr) return;
  const std::lock_guard lock(mutex_);
  const auto entry = due_.emplace(key, Clock::time_point::max()).first;
  entry->second = std::min(entry->second, Clock::now() + delay);
  added_.notify_one();
}

void WriteBehind::Run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  auto next = due_.end();
  const auto one_is_due = [&] {
    next = std::ranges::min_element(due_, {}, [](const auto& one) { return one.second; });
    return next != due_.end() && next->second <= Clock::now();
  };
  while (!stop.stop_requested()) {
    if (!added_.wait_for(lock, stop, std::chrono::seconds(1), one_is_due)) continue;
    const BundleTable::Key key = due_.extract(next).key();
    lock.unlock();
    const absl::Status status = Write(key, stop);
    if (ReasonOf(status) == Reason::kAbandoned || ReasonOf(status) == Reason::kVersionMismatch) {
      Schedule(key, {});
    } else if (!status.ok()) {
      Log(Level::kWarning, "{} of tenant {} is not on disk yet: {}", Quote(key.name),
          Quote(key.tenant), MessageOf(status));
      Schedule(key, kWriteRetryDelay);
    }
    lock.lock();
  }
}

absl::Status WriteBehind::Write(const BundleTable::Key& key, const std::stop_token& stop) {
  auto entry = context_.bundles.Get(key);
  const auto gives_way = [this](const Bundle& one) {
    return stopping_ && one.can_be_loaded_again();
  };
  if (!entry.ok() || !NeedsDiskCopy(**entry) || gives_way(**entry)) return absl::OkStatus();
  Bundle bundle = **entry;
  entry->reset();
  if (bundle.host) bundle.DropBuffers();
  const auto interrupt = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto current, context_.bundles.Get(key, bundle.info.version));
    const bool has_source =
        bundle.host ? current->host == bundle.host : current->residence == bundle.residence;
    if (has_source && !current->disk && !stop.stop_requested() && !gives_way(bundle))
      return absl::OkStatus();
    return Error(Reason::kAbandoned, "it has changed");
  };
  ASSIGN_OR_RETURN(const auto copy,
                   WriteDiskCopy(*context_.store, key, bundle, context_.staging, interrupt));
  const auto attach = [&](Bundle& current) {
    if (!current.disk) current.disk = copy;
    return absl::OkStatus();
  };
  return context_.bundles.Update(key, bundle.info.version, attach).status();
}

}  // namespace gpumemd::server
