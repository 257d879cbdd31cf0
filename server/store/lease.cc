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

}  // namespace

Lease::Lease(Id token, LeaseOptions options, Tenant& tenant, const Surroundings& surroundings)
    : token_(token),
      options_(std::move(options)),
      tenant_(tenant),
      limits_(surroundings.limits),
      holder_(std::make_shared<Holder>(LeaseInfo{.id = token.lease,
                                                 .tenant = options_.tenant,
                                                 .label = options_.label,
                                                 .peer = options_.peer,
                                                 .opened = std::chrono::system_clock::now()})),
      default_timeline_(
          std::make_shared<Timeline>(surroundings.default_device, surroundings.executor)) {}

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
  Possessions dropped;  // After the lock: there may be millions.
  const std::lock_guard lock(mutex_);
  holder_->EndLease();
  std::swap(dropped, owned_);
}

template <typename T>
absl::StatusOr<std::string> Lease::Add(
    T object) {  // NOLINT(performance-unnecessary-value-param): moved.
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
  if constexpr (std::is_same_v<T, View>) {
    object = object.Current();  // Under the lock, so that FollowMoves cannot miss it.
    holder_->Add(Holder::By::kHandle, *object.storage());
  }
  id.secret = secrets_.Next();
  table.emplace(id.secret, std::move(object));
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
  if constexpr (std::is_same_v<T, View>) {
    holder_->Remove(Holder::By::kHandle, *removed.mapped().storage());
  } else if constexpr (std::is_same_v<T, UserStream>) {
    owned_.destroyed_streams.push_back(removed.mapped().timeline);
    if (owned_.destroyed_streams.back()->Settled()) owned_.destroyed_streams.pop_back();
  }
  return std::move(removed.mapped());
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type.
#define GPUMEMD_POSSESSION(T)                           \
  template absl::StatusOr<std::string> Lease::Add(T);   \
  template absl::StatusOr<T> Lease::Find(Secret) const; \
  template std::optional<T> Lease::Remove(Secret);
// NOLINTEND(bugprone-macro-parentheses)
GPUMEMD_POSSESSION(View)
GPUMEMD_POSSESSION(UserStream)
GPUMEMD_POSSESSION(Fence)
GPUMEMD_POSSESSION(Ticket)
GPUMEMD_POSSESSION(Plan)
GPUMEMD_POSSESSION(Claim)

std::size_t Lease::handle_count() const {
  const std::lock_guard lock(mutex_);
  return std::get<Table<View>>(owned_.tables).size();
}

void Lease::FollowMoves() {
  const std::lock_guard lock(mutex_);
  for (auto& [secret, view] : std::get<Table<View>>(owned_.tables)) {
    View current = view.Current();
    if (current.storage() == view.storage()) continue;
    holder_->Add(Holder::By::kHandle, *current.storage());
    holder_->Remove(Holder::By::kHandle, *view.storage());
    view = std::move(current);
  }
}

absl::StatusOr<std::shared_ptr<Arena>> Lease::ArenaFor(const std::shared_ptr<BlockPool>& pool) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(status());
  std::shared_ptr<Arena>& arena = owned_.arenas[pool.get()];
  if (!arena) arena = std::make_shared<Arena>(pool, options_.tenant);
  return arena;
}

absl::Status Lease::Synchronize(Interrupt interrupt) {
  std::vector<std::shared_ptr<Timeline>> timelines = {default_timeline_};
  {
    const std::lock_guard lock(mutex_);
    std::ranges::copy(owned_.destroyed_streams, std::back_inserter(timelines));
    for (const auto& [secret, stream] : std::get<Table<UserStream>>(owned_.tables)) {
      timelines.push_back(stream.timeline);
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
