#include "server/peers/share_table.h"

#include <algorithm>

#include "common/status.h"
#include "server/peers/digest.h"

namespace gpumemd::server {
namespace {

// Tickets are Lamport timestamps that keep up with the clock, so that no two are likely to be
// equal.
std::uint64_t TicketAt(std::chrono::system_clock::time_point time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

bool HasKey(const Bundle& bundle, const std::string& key) {
  if (bundle.tier() == Tier::kSource) return false;
  if (bundle.fingerprint.starts_with(key) && bundle.fingerprint.substr(key.size()) == kReliableMark)
    return true;
  const auto digests = bundle.content->digests();
  return digests && digests->of_bundle == key;
}

}  // namespace

std::shared_ptr<Share> ShareTable::BeginArrival(const std::string& tenant, const std::string& key,
                                                BundleChunks::Pointer draft, std::size_t missing) {
  const std::lock_guard lock(mutex_);
  latest_ticket_ = std::max(latest_ticket_ + 1 + (SecretSource().Next64() % 1024),
                            TicketAt(std::chrono::system_clock::now()));
  return Add({tenant, key}, std::move(draft), missing, latest_ticket_);
}

absl::StatusOr<std::shared_ptr<Share>> ShareTable::OpenName(const BundleTable::Key& name,
                                                            Interrupt interrupt) {
  ASSIGN_OR_RETURN(BundleChunks::Pointer bundle, BundleChunks::OfCurrent(context_, name));
  bundle->content().MarkShared();
  ASSIGN_OR_RETURN(const Content::Digests digests, DigestsOf(*bundle, interrupt));
  const Key key{name.tenant, digests.of_bundle};
  std::shared_ptr<Share> open = FindOpen(key);
  if (open && &open->bundle().content() == &bundle->content() && open->ticket() == kComplete)
    return open;
  const std::lock_guard lock(mutex_);
  return Add(key, std::move(bundle), 0, kComplete);
}

absl::StatusOr<std::shared_ptr<Share>> ShareTable::OpenContent(const std::string& tenant,
                                                               const ContentQuery& query) {
  const Key key{tenant, query.key};
  std::shared_ptr<Share> open = FindOpen(key);
  if (open && open->ticket() == kComplete) return open;
  if (const std::optional<BundleTable::Key> name = FindInCatalogue(key)) {
    auto bundle = BundleChunks::OfCurrent(context_, *name);
    if (bundle.ok() && HasKey((*bundle)->bundle(), query.key)) {
      const std::lock_guard lock(mutex_);
      return Add(key, *std::move(bundle), 0, kComplete);
    }
  }
  if (open && open->ticket() < query.ticket) return open;
  return Error(Reason::kAbandoned, "it no longer has that version");
}

std::optional<std::uint64_t> ShareTable::Find(const std::string& tenant,
                                              const ContentQuery& query) {
  {
    const std::uint64_t plausible =
        TicketAt(std::chrono::system_clock::now() + std::chrono::years(1));
    const std::lock_guard lock(mutex_);
    latest_ticket_ = std::max(latest_ticket_, std::min(query.ticket, plausible));
  }
  // In this order, as a load is in the catalogue before it ceases to be open.
  const std::shared_ptr<Share> open = FindOpen({tenant, query.key});
  if (FindInCatalogue({tenant, query.key})) return kComplete;
  return open ? std::optional(open->ticket()) : std::nullopt;
}

std::shared_ptr<Share> ShareTable::FindOpen(const Key& key) {
  std::vector<std::shared_ptr<Share>> shares;  // One may end here, which must be after the lock.
  std::shared_ptr<Share> best;
  const std::lock_guard lock(mutex_);
  for (auto [each, end] = open_.equal_range(key); each != end; ++each) {
    const std::shared_ptr<Share>& share = shares.emplace_back(each->second.lock());
    if (share && !share->abandoned() && (!best || share->ticket() < best->ticket())) best = share;
  }
  return best;
}

std::optional<BundleTable::Key> ShareTable::FindInCatalogue(const Key& key) const {
  const std::vector<BundleTable::Entry> bundles = context_.bundles.List(key.first);
  const Bundle* best = nullptr;
  for (const BundleTable::Entry& bundle : bundles) {
    if (HasKey(*bundle, key.second) && (best == nullptr || bundle->tier() < best->tier()))
      best = bundle.get();
  }
  if (best == nullptr) return std::nullopt;
  return BundleTable::Key{key.first, best->info.name};
}

std::shared_ptr<Share> ShareTable::Add(const Key& key, BundleChunks::Pointer bundle,
                                       std::size_t missing, std::uint64_t ticket) {
  std::erase_if(open_, [](const auto& entry) { return entry.second.expired(); });
  auto share = std::make_shared<Share>(std::move(bundle), missing, ticket);
  open_.emplace(key, share);
  return share;
}

}  // namespace gpumemd::server
