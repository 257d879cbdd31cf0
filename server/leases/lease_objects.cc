#include "server/leases/lease_objects.h"

#include "common/status.h"

namespace gpumemd::server {
namespace {

// Tickets are limited together with the mappings that they become.
std::uint64_t LimitOf(Id::Kind kind, const Limits& limits) {
  switch (kind) {
    case Id::Kind::kHandle:
      return limits.handles;
    case Id::Kind::kStream:
      return limits.streams;
    case Id::Kind::kEvent:
      return limits.events;
    case Id::Kind::kPlan:
      return limits.plans;
    case Id::Kind::kClaim:
      return limits.claims;
    default:
      return limits.exports;
  }
}

// What one object takes of the heap, with its entry in a table that has just grown. Storage,
// tickets and plans have charges of their own.
constexpr std::uint64_t BytesOf(Id::Kind kind) {
  switch (kind) {
    case Id::Kind::kStream:
    case Id::Kind::kClaim:
      return 4 * kKiB;
    case Id::Kind::kEvent:
      return 448;
    default:
      return 176;
  }
}

}  // namespace

template <typename T>
absl::StatusOr<std::string> LeaseObjects::Add(T object, std::uint64_t call) {
  Id id = token_;
  id.kind = kKindOf<T>;
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(closed_);
  auto& table = std::get<Table<T>>(contents_.tables);
  std::size_t count = table.size();
  if constexpr (std::is_same_v<T, UserStream>) {
    // A destroyed stream counts while it has work, as it then still has a thread.
    std::erase_if(contents_.destroyed_streams,
                  [](const auto& stream) { return stream->Settled(); });
    count += contents_.destroyed_streams.size();
  }
  if (const std::uint64_t limit = LimitOf(id.kind, limits_); count >= limit) {
    return LimitReached("lease", limit, fmt::format("{}s", KindName(id.kind)));
  }
  RETURN_IF_ERROR(contents_.charge.Add(BytesOf(id.kind)));
  if constexpr (std::is_same_v<T, View>) {
    object = object.Current();  // Under the lock, so that FollowMoves cannot miss it.
    holder_->Add(Holder::By::kHandle, *object.storage());
  }
  id.secret = secrets_.Next();
  table.emplace(id.secret, Owned<T>{std::move(object), call});
  return id.ToString();
}

template <typename T>
absl::StatusOr<T> LeaseObjects::Find(Secret secret) const {
  const std::lock_guard lock(mutex_);
  const auto& table = std::get<Table<T>>(contents_.tables);
  if (const auto found = table.find(secret); found != table.end()) return found->second.object;
  return Error(Reason::kUnknownHandle, "the {} was released, or never existed",
               KindName(kKindOf<T>));
}

template <typename T>
std::optional<T> LeaseObjects::Remove(Secret secret) {
  const std::lock_guard lock(mutex_);
  auto& table = std::get<Table<T>>(contents_.tables);
  auto removed = table.extract(secret);
  if (!removed) return std::nullopt;
  contents_.charge.Refund(BytesOf(kKindOf<T>));
  // A table that stayed large would be memory that nothing is charged for.
  if (table.capacity() > 1024 && table.size() < table.capacity() / 8) table.rehash(0);
  T& object = removed.mapped().object;
  if constexpr (std::is_same_v<T, View>) {
    holder_->Remove(Holder::By::kHandle, *object.storage());
  } else if constexpr (std::is_same_v<T, UserStream>) {
    contents_.destroyed_streams.push_back(object.timeline);
    if (contents_.destroyed_streams.back()->Settled()) contents_.destroyed_streams.pop_back();
  }
  return std::move(object);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type.
#define GPUMEMD_INSTANTIATE(T)                                              \
  template absl::StatusOr<std::string> LeaseObjects::Add(T, std::uint64_t); \
  template absl::StatusOr<T> LeaseObjects::Find(Secret) const;              \
  template std::optional<T> LeaseObjects::Remove(Secret);
// NOLINTEND(bugprone-macro-parentheses)
GPUMEMD_INSTANTIATE(View)
GPUMEMD_INSTANTIATE(UserStream)
GPUMEMD_INSTANTIATE(Fence)
GPUMEMD_INSTANTIATE(Ticket)
GPUMEMD_INSTANTIATE(Plan)
GPUMEMD_INSTANTIATE(Claim)

void LeaseObjects::Abandon(std::uint64_t call) {
  std::apply([&](const auto&... tables) { (RemoveMadeBy(tables, call), ...); }, contents_.tables);
}

template <typename T>
void LeaseObjects::RemoveMadeBy(const Table<T>& table, std::uint64_t call) {
  std::vector<Secret> made;
  std::unique_lock lock(mutex_);
  for (const auto& [secret, owned] : table) {
    if (owned.call == call) made.push_back(secret);
  }
  lock.unlock();
  for (const Secret secret : made) Remove<T>(secret);
}

std::size_t LeaseObjects::handle_count() const {
  const std::lock_guard lock(mutex_);
  return std::get<Table<View>>(contents_.tables).size();
}

void LeaseObjects::FollowMoves() {
  const std::lock_guard lock(mutex_);
  for (auto& [secret, handle] : std::get<Table<View>>(contents_.tables)) {
    View& view = handle.object;
    View current = view.Current();
    if (current.storage() == view.storage()) continue;
    holder_->Add(Holder::By::kHandle, *current.storage());
    holder_->Remove(Holder::By::kHandle, *view.storage());
    view = std::move(current);
  }
}

absl::StatusOr<std::shared_ptr<Arena>> LeaseObjects::ArenaFor(
    const std::shared_ptr<BlockPool>& pool, bool for_bundle) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(closed_);
  std::shared_ptr<Arena>& arena = contents_.arenas[{pool.get(), for_bundle}];
  if (!arena) arena = std::make_shared<Arena>(pool, account_, token_.lease);
  return arena;
}

std::vector<std::shared_ptr<Timeline>> LeaseObjects::Timelines() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Timeline>> timelines = contents_.destroyed_streams;
  for (const auto& [secret, stream] : std::get<Table<UserStream>>(contents_.tables)) {
    timelines.push_back(stream.object.timeline);
  }
  return timelines;
}

void LeaseObjects::Close(const absl::Status& reason) {
  Contents dropped;  // After the lock: there may be millions.
  const std::lock_guard lock(mutex_);
  closed_.Update(reason);
  holder_->EndLease();
  std::swap(dropped, contents_);
}

}  // namespace gpumemd::server
