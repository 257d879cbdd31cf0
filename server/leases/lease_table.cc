#include "server/leases/lease_table.h"

#include <algorithm>

#include "common/base/sleep.h"
#include "common/status.h"
#include "server/log/log.h"

namespace gpumemd::server {

LeaseTable::LeaseTable(const Lease::Dependencies& dependencies)
    : dependencies_(dependencies),
      expirer_([this](const std::stop_token& stop) { ExpireLeases(stop); }) {}

absl::StatusOr<std::shared_ptr<Lease>> LeaseTable::Open(LeaseOptions options) {
  constexpr std::size_t kMaxLabelBytes = 256;
  if (options.label.size() > kMaxLabelBytes) {
    return Error(Reason::kInvalidArgument, "the label has {} bytes, and at most {} are allowed",
                 options.label.size(), kMaxLabelBytes);
  }
  options.ttl =
      options.ttl.count() == 0 ? kDefaultTtl : std::clamp(options.ttl, kShortestTtl, kLongestTtl);

  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(status());
  Tenant& tenant = tenants_[options.tenant];
  if (const std::uint64_t limit = dependencies_.limits.leases; !tenant.leases.Add(limit)) {
    return LimitReached("tenant", limit, "leases");
  }
  const Id token{Id::Kind::kLease, instance_, ++last_number_, secrets_.Next()};
  auto lease = std::make_shared<Lease>(token, std::move(options), tenant, dependencies_);
  holders_.emplace(token.lease, lease->holder());
  leases_.emplace(token.lease, lease);
  opened_ = true;
  return lease;
}

absl::StatusOr<std::shared_ptr<Lease>> LeaseTable::Authenticate(std::string_view token,
                                                                const std::string& tenant) const {
  ASSIGN_OR_RETURN(const Id id, Id::Parse(token, Id::Kind::kLease, instance_));
  std::shared_ptr<Lease> lease = Find(id.lease);
  // One comparison of the whole secret: its time tells nothing about where the two differ.
  if (lease && (lease->token().secret ^ id.secret) == 0 && lease->options().tenant == tenant) {
    return lease;
  }
  return Error(Reason::kLeaseEnded,
               "the lease has ended: it was closed, or its client was silent or disconnected");
}

std::shared_ptr<Lease> LeaseTable::Find(std::uint64_t number) const {
  const std::lock_guard lock(mutex_);
  const auto found = leases_.find(number);
  return found == leases_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Lease>> LeaseTable::List() const {
  std::vector<std::shared_ptr<Lease>> leases;
  const std::lock_guard lock(mutex_);
  leases.reserve(leases_.size());
  for (const auto& [number, lease] : leases_) leases.push_back(lease);
  return leases;
}

std::vector<std::shared_ptr<const Holder>> LeaseTable::Holders(
    const std::optional<std::string>& tenant) const {
  std::vector<std::shared_ptr<const Holder>> holders;
  const std::lock_guard lock(mutex_);
  for (const auto& [number, weak] : holders_) {
    std::shared_ptr<Holder> holder = weak.lock();
    if (holder && (!tenant || holder->identity().tenant == *tenant) &&
        (leases_.contains(number) || holder->exports().count() > 0)) {
      holders.push_back(std::move(holder));
    }
  }
  return holders;
}

std::shared_ptr<Holder> LeaseTable::AddEndedHolder(LeaseInfo identity) {
  const std::lock_guard lock(mutex_);
  tenants_.try_emplace(identity.tenant);
  identity.id = ++last_number_;
  auto holder = std::make_shared<Holder>(std::move(identity));
  holder->EndLease();
  holders_.emplace(last_number_, holder);
  return holder;
}

std::map<std::string, const Tenant*> LeaseTable::Tenants() const {
  std::map<std::string, const Tenant*> tenants;
  const std::lock_guard lock(mutex_);
  for (const auto& [name, tenant] : tenants_) tenants.emplace(name, &tenant);
  return tenants;
}

Tenant& LeaseTable::TenantNamed(const std::string& name) {
  const std::lock_guard lock(mutex_);
  return tenants_[name];
}

absl::StatusOr<Ticket> LeaseTable::FindTicket(std::string_view ticket) const {
  ASSIGN_OR_RETURN(const Id id, Id::Parse(ticket, Id::Kind::kTicket, instance_));
  if (const std::shared_ptr<Lease> owner = Find(id.lease))
    return owner->objects().Find<Ticket>(id.secret);
  return Error(Reason::kUnknownHandle, "the ticket's lease has ended");
}

absl::StatusOr<Ticket> LeaseTable::Redeem(std::string_view ticket) {
  ASSIGN_OR_RETURN(const Id id, Id::Parse(ticket, Id::Kind::kTicket, instance_));
  const std::shared_ptr<Lease> owner = Find(id.lease);
  if (auto found = owner ? owner->objects().Remove<Ticket>(id.secret) : std::nullopt) {
    return *std::move(found);
  }
  return Error(Reason::kUnknownHandle, "the ticket was used already, or its lease has ended");
}

void LeaseTable::End(const std::shared_ptr<Lease>& lease, std::string_view why) {
  {
    const std::lock_guard lock(mutex_);
    if (leases_.erase(lease->token().lease) == 0) return;
  }
  lease->tenant().leases.Remove();
  if (const std::size_t handles = lease->objects().handle_count(); handles > 0) {
    Log(Level::kInfo, "the lease of {} ended with {} handle(s) because {}",
        Quote(lease->options().label), handles, why);
  }
  lease->End(Error(Reason::kLeaseEnded, "the lease ended because {}", why));
}

void LeaseTable::Close(const absl::Status& reason) {
  closed_.Update(reason);
  expirer_ = {};
  std::unique_lock lock(mutex_);
  const auto leases = std::exchange(leases_, {});
  lock.unlock();
  for (const auto& [number, lease] : leases) lease->End(reason);
}

void LeaseTable::ExpireLeases(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kInterval(50);
  constexpr std::chrono::seconds kLongestWithoutLook(5);
  Lease::Clock::time_point earliest_expiry;
  while (SleepUnlessStopped(kInterval, stop)) {
    // Looks ahead by one interval, so that a lease ends within its TTL and not just after it.
    const auto now = Lease::Clock::now();
    const auto next_look = now + kInterval;
    // To look at a thousand leases each time would keep an idle daemon busy.
    if (!opened_.exchange(false) && earliest_expiry > next_look) continue;
    earliest_expiry = now + kLongestWithoutLook;
    for (const auto& lease : List()) {
      const auto expiry = lease->Expiry(now);
      earliest_expiry = std::min(earliest_expiry, expiry);
      if (expiry > next_look) continue;
      // On another thread, as a large lease takes a while and others may expire meanwhile.
      const absl::Status started = dependencies_.executor.Run([this, lease] {
        End(lease, fmt::format("it saw no call for {} ms", lease->options().ttl.count()));
      });
      if (!started.ok()) Log(Level::kWarning, "a lease's end is held up: {}", MessageOf(started));
    }
    const std::lock_guard lock(mutex_);
    std::erase_if(holders_, [](const auto& entry) { return entry.second.expired(); });
  }
}

}  // namespace gpumemd::server
