#include "client/cpp/session/recovery.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "client/cpp/objects/reference.h"

namespace gpumemd {
namespace internal {

struct OpenedBundles::Entry {
  struct Held {
    std::string name;  // Of a tensor or a file that lies in it.
    bool is_file;
    std::weak_ptr<Reference> buffer;
  };

  bool unused() const {
    return std::ranges::all_of(held, [](const Held& one) { return one.buffer.expired(); });
  }

  absl::Status Reopen(const std::shared_ptr<Connection>& connection) {
    const Lease& now = connection->lease();
    if (lease == &now || unused()) return absl::OkStatus();
    const absl::StatusOr<Bundle> current = OpenOnce(connection, name);
    if (ReasonOf(current.status()) != Reason::kUnknownBundle) RETURN_IF_ERROR(current);
    const bool same = current.ok() && current->info().version == version;
    const absl::Status loss = same ? absl::OkStatus() : Loss(now, current);
    for (const Held& one : held) {
      const std::shared_ptr<Reference> buffer = one.buffer.lock();
      if (!buffer || !buffer->owned()) continue;
      if (same) {
        const Tensor& fresh = (one.is_file ? current->files() : current->tensors()).at(one.name);
        buffer->SwapHandles(*PrivateAccess::ReferenceOf(fresh.buffer));
      } else {
        buffer->MarkLost(loss);
      }
    }
    lease = &now;
    return absl::OkStatus();
  }

  absl::Status Loss(const Lease& now, const absl::StatusOr<Bundle>& current) const {
    const bool restarted = now.info().instance != lease->info().instance;
    return Error(
        restarted ? Reason::kOtherDaemon : Reason::kLeaseEnded,
        "version {} of {} was lost when {}, and the name is {}", version, Quote(name),
        restarted ? "the daemon restarted" : "the client's lease ended",
        current.ok() ? fmt::format("now at version {}", current->info().version) : "absent");
  }

  std::string name;
  std::uint64_t version;
  const Lease* lease;
  std::vector<Held> held;
};

void OpenedBundles::Remember(const Bundle& bundle, const Lease& lease) {
  auto entry = std::make_shared<Entry>(Entry{bundle.info().name, bundle.info().version, &lease});
  absl::flat_hash_set<const Reference*> seen;
  for (const bool is_file : {false, true}) {
    for (const auto& [name, tensor] : is_file ? bundle.files() : bundle.tensors()) {
      const std::shared_ptr<Reference>& buffer = PrivateAccess::ReferenceOf(tensor.buffer);
      if (seen.insert(buffer.get()).second) entry->held.push_back({name, is_file, buffer});
    }
  }
  const std::lock_guard lock(mutex_);
  if (entries_.size() >= sweep_at_) {
    std::erase_if(entries_, [](const auto& old) { return old->unused(); });
    sweep_at_ = 2 * entries_.size();
  }
  entries_.push_back(std::move(entry));
}

absl::Status OpenedBundles::Reopen(const std::shared_ptr<Connection>& connection) {
  const std::lock_guard reopening(reopening_);
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<Entry>> entries = entries_;
  lock.unlock();
  for (const auto& entry : entries) RETURN_IF_ERROR(entry->Reopen(connection));
  return absl::OkStatus();
}

absl::Status Recover(const std::shared_ptr<Connection>& connection, const absl::Status& failure,
                     std::optional<std::chrono::milliseconds> timeout,
                     const std::stop_token& stop) {
  const Reason reason = ReasonOf(failure);
  // Over TCP, the call itself has waited for as long as the client's options say.
  const bool away = reason == Reason::kUnreachable && (timeout || connection->address().is_unix());
  if (!away && reason != Reason::kOtherDaemon && reason != Reason::kShuttingDown) return failure;
  RETURN_IF_ERROR(connection->leases().ReplaceIfEnded(
      timeout.value_or(connection->options().reconnect_timeout), stop));
  return connection->opened().Reopen(connection);
}

absl::Status RecoverFirst(const std::shared_ptr<Connection>& connection,
                          const CallOptions& options) {
  const absl::Status status =
      connection->Call<v1::BatchResponse>(v1::BatchRequest(), options).status();
  return status.ok() ? status : Recover(connection, status, std::nullopt, options.stop);
}

}  // namespace internal

absl::Status Client::Reconnect(std::optional<std::chrono::milliseconds> timeout) const {
  RETURN_IF_ERROR(connection_->leases().ReplaceIfEnded(
      timeout.value_or(connection_->options().reconnect_timeout), {}));
  return connection_->opened().Reopen(connection_);
}

}  // namespace gpumemd
