#include "server/store/lease.h"

#include <algorithm>
#include <iterator>

#include "common/status.h"

namespace gpumemd::server {
namespace {

// Each holds a thread. More than one is for a client that reconnects before its old one is missed.
constexpr std::uint64_t kMaxAttachments = 16;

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

// What one takes of the heap, with its entry in a table that has just grown. Storage, tickets and
// plans have charges of their own.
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

Lease::Lease(Id token, LeaseOptions options, Tenant& tenant, const Surroundings& surroundings)
    : token_(token),
      options_(std::move(options)),
      tenant_(tenant),
      limits_(surroundings.limits),
      budget_(Budget::ShareOf(surroundings.budgets.Of(options_.tenant), "the lease")),
      holder_(std::make_shared<Holder>(LeaseInfo{.id = token.lease,
                                                 .tenant = options_.tenant,
                                                 .label = options_.label,
                                                 .peer = options_.peer,
                                                 .opened = std::chrono::system_clock::now()})),
      default_timeline_(std::make_shared<Timeline>(surroundings.default_device,
                                                   surroundings.executor, budget_)) {}

void Lease::Unhold() {
  Renew();
  --holds_;
}

bool Lease::Expired(Clock::time_point now) const {
  return holds_ == 0 && now - renewed_.load() >= options_.ttl;
}

absl::Status Lease::Attach() {
  if (!attachments_.Add(kMaxAttachments)) {
    return LimitReached("lease", kMaxAttachments, "KeepLease calls");
  }
  Hold();
  return absl::OkStatus();
}

bool Lease::Detach() {
  Unhold();
  attachments_.Remove();
  return attachments_.count() == 0 && options_.end_on_disconnect;
}

absl::Status Lease::BeginCall() {
  const std::uint64_t share = RoundUp(limits_.calls_in_flight, 8) / 8;
  if (!calls_.Add(share)) return LimitReached("lease", share, "calls in flight");
  if (!tenant_.calls.Add(limits_.calls_in_flight)) {
    calls_.Remove();
    return LimitReached("tenant", limits_.calls_in_flight, "calls in flight");
  }
  Hold();
  return absl::OkStatus();
}

void Lease::EndCall() {
  Unhold();
  tenant_.calls.Remove();
  calls_.Remove();
}

void Lease::End(const absl::Status& reason) {
  end_.Update(reason);
  writes_.Close();
  Possessions dropped;  // After the lock: there may be millions.
  const std::lock_guard lock(mutex_);
  holder_->EndLease();
  std::swap(dropped, owned_);
}

template <typename T>
absl::StatusOr<std::string> Lease::Add(T object, std::uint64_t call) {
  Id id = token_;
  id.kind = kKindOf<T>;
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(status());
  auto& table = std::get<Table<T>>(owned_.tables);
  std::size_t count = table.size();
  if constexpr (std::is_same_v<T, UserStream>) {
    // One that was destroyed has a thread for as long as it has work.
    std::erase_if(owned_.destroyed_streams, [](const auto& stream) { return stream->Settled(); });
    count += owned_.destroyed_streams.size();
  }
  if (const std::uint64_t limit = LimitOf(id.kind, limits_); count >= limit) {
    return LimitReached("lease", limit, fmt::format("{}s", KindName(id.kind)));
  }
  RETURN_IF_ERROR(owned_.charge.Add(BytesOf(id.kind)));
  if constexpr (std::is_same_v<T, View>) {
    object = object.Current();  // Under the lock, so that FollowMoves cannot miss it.
    holder_->Add(Holder::By::kHandle, *object.storage());
  }
  id.secret = secrets_.Next();
  table.emplace(id.secret, Owned<T>{std::move(object), call});
  return id.ToString();
}

template <typename T>
absl::StatusOr<T> Lease::Find(Secret secret) const {
  const std::lock_guard lock(mutex_);
  const auto& table = std::get<Table<T>>(owned_.tables);
  if (const auto found = table.find(secret); found != table.end()) return found->second.object;
  return Error(Reason::kUnknownHandle, "the {} was released, or never existed",
               KindName(kKindOf<T>));
}

template <typename T>
std::optional<T> Lease::Remove(Secret secret) {
  const std::lock_guard lock(mutex_);
  auto& table = std::get<Table<T>>(owned_.tables);
  auto removed = table.extract(secret);
  if (!removed) return std::nullopt;
  owned_.charge.Refund(BytesOf(kKindOf<T>));
  // A table that stayed large would be memory that nothing is charged for.
  if (table.capacity() > 1024 && table.size() < table.capacity() / 8) table.rehash(0);
  T& object = removed.mapped().object;
  if constexpr (std::is_same_v<T, View>) {
    holder_->Remove(Holder::By::kHandle, *object.storage());
  } else if constexpr (std::is_same_v<T, UserStream>) {
    owned_.destroyed_streams.push_back(object.timeline);
    if (owned_.destroyed_streams.back()->Settled()) owned_.destroyed_streams.pop_back();
  }
  return std::move(object);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type.
#define GPUMEMD_POSSESSION(T)                                        \
  template absl::StatusOr<std::string> Lease::Add(T, std::uint64_t); \
  template absl::StatusOr<T> Lease::Find(Secret) const;              \
  template std::optional<T> Lease::Remove(Secret);
// NOLINTEND(bugprone-macro-parentheses)
GPUMEMD_POSSESSION(View)
GPUMEMD_POSSESSION(UserStream)
GPUMEMD_POSSESSION(Fence)
GPUMEMD_POSSESSION(Ticket)
GPUMEMD_POSSESSION(Plan)
GPUMEMD_POSSESSION(Claim)

void Lease::Abandon(std::uint64_t call) {
  std::apply([&](const auto&... tables) { (RemoveMadeBy(tables, call), ...); }, owned_.tables);
}

template <typename T>
void Lease::RemoveMadeBy(const Table<T>& table, std::uint64_t call) {
  std::vector<Secret> made;
  std::unique_lock lock(mutex_);
  for (const auto& [secret, owned] : table) {
    if (owned.call == call) made.push_back(secret);
  }
  lock.unlock();
  for (const Secret secret : made) Remove<T>(secret);
}

std::size_t Lease::handle_count() const {
  const std::lock_guard lock(mutex_);
  return std::get<Table<View>>(owned_.tables).size();
}

void Lease::FollowMoves() {
  const std::lock_guard lock(mutex_);
  for (auto& [secret, handle] : std::get<Table<View>>(owned_.tables)) {
    View& view = handle.object;
    View current = view.Current();
    if (current.storage() == view.storage()) continue;
    holder_->Add(Holder::By::kHandle, *current.storage());
    holder_->Remove(Holder::By::kHandle, *view.storage());
    view = std::move(current);
  }
}

absl::StatusOr<std::shared_ptr<Arena>> Lease::ArenaFor(const std::shared_ptr<BlockPool>& pool,
                                                       bool for_bundle) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(status());
  std::shared_ptr<Arena>& arena = owned_.arenas[{pool.get(), for_bundle}];
  if (!arena) arena = std::make_shared<Arena>(pool, account(), token_.lease);
  return arena;
}

absl::Status Lease::Synchronize(Interrupt interrupt) {
  std::vector<std::shared_ptr<Timeline>> timelines = {default_timeline_};
  {
    const std::lock_guard lock(mutex_);
    std::ranges::copy(owned_.destroyed_streams, std::back_inserter(timelines));
    for (const auto& [secret, stream] : std::get<Table<UserStream>>(owned_.tables)) {
      timelines.push_back(stream.object.timeline);
    }
  }
  // A failure is reported only once, so none is taken while the wait may still be interrupted.
  absl::Status interruption;
  const auto note_interruption = [&] { return interruption = interrupt(); };
  for (const auto& timeline : timelines) {
    timeline->Wait(note_interruption).IgnoreError();
    RETURN_IF_ERROR(interruption);
  }
  absl::Status failure;
  for (const auto& timeline : timelines) {
    // This waits only for what another call has queued meanwhile.
    if (interruption.ok()) failure.Update(timeline->Synchronize(note_interruption));
  }
  return failure;
}

}  // namespace gpumemd::server
