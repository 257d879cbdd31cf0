#include "server/store/lease.h"

#include "common/status.h"

namespace gpumemd::server {

Lease::Lease(Id token, LeaseOptions options, Device& default_device, Executor& executor)
    : token_(token),
      options_(std::move(options)),
      default_timeline_(std::make_shared<Timeline>(default_device, executor)) {}

void Lease::Unhold() {
  Renew();
  --holds_;
}

bool Lease::Expired(Clock::time_point now) const {
  return holds_ == 0 && now - renewed_.load() >= options_.ttl;
}

void Lease::Attach() {
  ++attachments_;
  Hold();
}

bool Lease::Detach() {
  Unhold();
  return --attachments_ == 0 && options_.end_on_disconnect;
}

void Lease::End(const absl::Status& reason) {
  end_.Update(reason);
  Possessions dropped;  // After the lock: there may be millions.
  const std::lock_guard lock(mutex_);
  std::swap(dropped, owned_);
}

template <typename T>
absl::StatusOr<std::string> Lease::Add(
    T object) {  // NOLINT(performance-unnecessary-value-param): moved.
  Id id = token_;
  id.kind = kKindOf<T>;
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(status());
  id.secret = secrets_.Next();
  std::get<Table<T>>(owned_.tables).emplace(id.secret, std::move(object));
  return id.ToString();
}

template <typename T>
absl::StatusOr<T> Lease::Find(Secret secret) const {
  const std::lock_guard lock(mutex_);
  const auto& table = std::get<Table<T>>(owned_.tables);
  if (const auto found = table.find(secret); found != table.end()) return found->second;
  return Error(Reason::kUnknownHandle, "the {} was released, or never existed",
               KindName(kKindOf<T>));
}

template <typename T>
std::optional<T> Lease::Remove(Secret secret) {
  const std::lock_guard lock(mutex_);
  auto removed = std::get<Table<T>>(owned_.tables).extract(secret);
  if (!removed) return std::nullopt;
  if constexpr (std::is_same_v<T, UserStream>) {
    owned_.destroyed_streams.push_back(removed.mapped().timeline);
    std::erase_if(owned_.destroyed_streams, [](const auto& stream) { return stream->Settled(); });
  }
  return std::move(removed.mapped());
}

template absl::StatusOr<std::string> Lease::Add(View);
template absl::StatusOr<std::string> Lease::Add(UserStream);
template absl::StatusOr<std::string> Lease::Add(Fence);
template absl::StatusOr<std::string> Lease::Add(Ticket);
template absl::StatusOr<View> Lease::Find(Secret) const;
template absl::StatusOr<UserStream> Lease::Find(Secret) const;
template absl::StatusOr<Fence> Lease::Find(Secret) const;
template std::optional<View> Lease::Remove(Secret);
template std::optional<UserStream> Lease::Remove(Secret);
template std::optional<Fence> Lease::Remove(Secret);
template std::optional<Ticket> Lease::Remove(Secret);

std::size_t Lease::handle_count() const {
  const std::lock_guard lock(mutex_);
  return std::get<Table<View>>(owned_.tables).size();
}

absl::StatusOr<std::shared_ptr<Arena>> Lease::ArenaFor(const std::shared_ptr<BlockPool>& pool) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(status());
  std::shared_ptr<Arena>& arena = owned_.arenas[pool.get()];
  if (!arena) arena = std::make_shared<Arena>(pool, options_.tenant);
  return arena;
}

absl::Status Lease::Synchronize(Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  std::vector<std::shared_ptr<Timeline>> timelines = owned_.destroyed_streams;
  for (const auto& [secret, stream] : std::get<Table<UserStream>>(owned_.tables)) {
    timelines.push_back(stream.timeline);
  }
  lock.unlock();
  absl::Status failure = default_timeline_->Synchronize(interrupt);
  for (const auto& timeline : timelines) failure.Update(timeline->Synchronize(interrupt));
  return failure;
}

}  // namespace gpumemd::server
