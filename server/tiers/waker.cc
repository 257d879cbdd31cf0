#include "server/tiers/waker.h"

#include <algorithm>

#include "common/status.h"
#include "server/log/log.h"
#include "server/tiers/disk_tier.h"
#include "server/tiers/host_tier.h"

namespace gpumemd::server {

absl::StatusOr<Resident> PinCurrent(const BundleTable& bundles, const BundleTable::Key& key) {
  while (true) {
    ASSIGN_OR_RETURN(BundleTable::Entry bundle, bundles.Get(key));
    const std::shared_ptr<Activity> activity = std::exchange(bundle, nullptr)->activity;
    Activity::Guard pin = activity->Pin();
    ASSIGN_OR_RETURN(bundle, bundles.Get(key));
    if (bundle->activity == activity) return Resident{std::move(bundle), std::move(pin)};
  }
}

absl::Status AllocateBlocksIn(const std::shared_ptr<BlockPool>& pool, const Footprint& footprint,
                              const std::string& tenant, Blocks& blocks, Interrupt interrupt) {
  const std::uint64_t size = footprint.BytesIn(*pool);
  if (!pool->ExpectRoom(size, tenant).ok()) RETURN_IF_ERROR(pool->Reclaim(interrupt));
  RETURN_IF_ERROR(pool->ExpectRoom(size, tenant));
  const auto arena = std::make_shared<Arena>(pool, Account{tenant});
  Blocks more = blocks;
  for (std::size_t i = 0; i < more.size(); ++i) {
    if (footprint.blocks[i].pool != pool) continue;
    ASSIGN_OR_RETURN(more[i], arena->AllocateBlock(footprint.blocks[i].size, interrupt));
  }
  blocks = std::move(more);
  return absl::OkStatus();
}

absl::StatusOr<Resident> Waker::Wake(const Requester& requester, const std::string& name, Mode mode,
                                     Interrupt interrupt, std::uint64_t* version) {
  const BundleTable::Key key{requester.tenant, name};
  const auto is_late = [&] { return Activity::Clock::now() >= requester.deadline; };
  std::shared_ptr<void> turn;
  for (bool was_demoted = false;;) {
    if (mode == Mode::kInTurn && !was_demoted) {
      RETURN_IF_ERROR(PollUntil(interrupt, [&] {
        const auto current = context_.bundles.Get(key);
        return !current.ok() || !(*current)->resident() || !(*current)->activity->recalled() ||
               is_late();
      }));
    }
    ASSIGN_OR_RETURN(Resident current, PinCurrent(context_.bundles, key));
    current.was_demoted = was_demoted;
    if (current.bundle->resident()) return current;
    if (mode == Mode::kResidentOnly) return Error(Reason::kBusy, "{} is not resident", Quote(name));

    const Footprint& footprint = *current.bundle->footprint;
    if (mode == Mode::kInTurn && !turn && !footprint.blocks.empty()) {
      const LineKey line{key.tenant, footprint.blocks.front().pool.get()};
      current = {};
      ASSIGN_OR_RETURN(turn, AwaitTurn(line, key, requester.deadline, interrupt));
      continue;
    }
    const std::uint64_t found = current.bundle->info.version;
    if (version != nullptr) *version = found;
    const std::shared_ptr<Activity> activity = std::exchange(current.bundle, nullptr)->activity;
    const absl::Status status = Promote(requester, key, found, interrupt);
    if (ReasonOf(status) == Reason::kVersionMismatch) continue;
    if (ReasonOf(status) == Reason::kAbandoned) {
      RETURN_IF_ERROR(interrupt());
      RETURN_IF_ERROR(PollUntil(interrupt, [&] { return !activity->waking(); }));
      was_demoted = true;
      continue;
    }
    RETURN_IF_ERROR(Annotate(status, "cannot wake " + Quote(name)));
    // The first pin lasts until there is another.
    ASSIGN_OR_RETURN(Resident woken, PinCurrent(context_.bundles, key));
    woken.was_demoted = was_demoted = true;
    if (woken.bundle->resident()) return woken;
  }
}

absl::StatusOr<std::shared_ptr<void>> Waker::AwaitTurn(const LineKey& line_key,
                                                       const BundleTable::Key& key,
                                                       Activity::Clock::time_point deadline,
                                                       Interrupt interrupt) {
  std::shared_ptr<void> turn;  // Declared before the lock, which its deleter takes.
  std::unique_lock lock(mutex_);
  std::list<char>& line = lines_[line_key];
  const auto place = line.emplace(line.end());
  turn = {this, [this, &line, place](void*) {
            const std::lock_guard lock(mutex_);
            line.erase(place);
            line_moved_.notify_all();
          }};
  RETURN_IF_ERROR(WaitUntil(line_moved_, lock, interrupt, [&] {
    if (place == line.begin() || Activity::Clock::now() >= deadline) return true;
    const auto current = context_.bundles.Get(key);
    if (!current.ok()) return true;
    const Bundle& bundle = **current;
    if (bundle.resident()) return !bundle.activity->recalled();
    if (evictor_.IsEvicting(*line_key.second)) return false;  // The room is made for another.
    const auto shortfall =
        line_key.second->ShortfallFor(bundle.footprint->BytesIn(*line_key.second), key.tenant);
    return shortfall.ok() && shortfall->of_pool + shortfall->of_tenant == 0;
  }));
  return turn;
}

absl::Status Waker::Promote(const Requester& requester, const BundleTable::Key& key,
                            std::uint64_t version, Interrupt interrupt) {
  ASSIGN_OR_RETURN(const BundleTable::Entry bundle, context_.bundles.Get(key, version));
  if (bundle->resident()) return absl::OkStatus();
  const Tier tier = bundle->tier();
  if (tier == Tier::kSource) {
    return Error(Reason::kBadFile, "it had not been written to disk when the daemon ended");
  }
  Marks marks;
  ASSIGN_OR_RETURN(Blocks blocks, AllocateBlocks(requester, *bundle, marks, interrupt));
  const auto start = Activity::Clock::now();
  RETURN_IF_ERROR(
      tier == Tier::kHost
          ? ReadHostCopy(*bundle->host, blocks, context_.staging, interrupt)
          : ReadDiskCopy(*context_.store, *bundle, blocks, context_.staging, interrupt));
  const std::vector<View> buffers = bundle->footprint->Place(blocks, key.tenant);
  blocks.clear();
  RETURN_IF_ERROR(context_.bundles.Update(key, version, [&](Bundle& current) {
    if (!current.resident()) current.SetBuffers(buffers);
    return absl::OkStatus();
  }));

  const auto time = std::chrono::floor<std::chrono::microseconds>(Activity::Clock::now() - start);
  bundle->activity->Touch(Activity::Clock::now());
  for (TierCounters* counters :
       {&bundle->activity->counters(), &context_.leases.TenantNamed(key.tenant).tiers}) {
    ++counters->wakes;
    counters->wake_us += time.count();
  }
  Log(Level::kInfo, "woke {} of tenant {} from {} in {:.3f} s", Quote(key.name), Quote(key.tenant),
      TierName(tier), std::chrono::duration<double>(time).count());
  return absl::OkStatus();
}

absl::StatusOr<Blocks> Waker::AllocateBlocks(const Requester& requester, const Bundle& bundle,
                                             Marks& marks, Interrupt interrupt) {
  const Footprint& footprint = *bundle.footprint;
  Blocks blocks(footprint.blocks.size());
  for (std::size_t first = 0; first < blocks.size(); ++first) {
    if (blocks[first]) continue;
    const std::shared_ptr<BlockPool>& pool = footprint.blocks[first].pool;
    const std::uint64_t size = footprint.BytesIn(*pool);
    const auto attempt = [&]() -> absl::Status {
      Activity::Guard mine = marks.waking ? marks.waking : bundle.activity->TryBeginWake();
      ASSIGN_OR_RETURN(
          const auto current,
          context_.bundles.Get({requester.tenant, bundle.info.name}, bundle.info.version));
      if (!mine || current->resident()) return Error(Reason::kAbandoned, "another has woken it");
      // Before the first block, or a survey would find memory that nobody has.
      Activity::Guard filling = bundle.activity->MarkFilling();
      RETURN_IF_ERROR(AllocateBlocksIn(pool, footprint, requester.tenant, blocks, interrupt));
      marks.waking = std::move(mine);
      if (std::ranges::find(blocks, nullptr) == blocks.end()) marks.filling = std::move(filling);
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(evictor_.MakeRoom(requester, {pool, size}, attempt, interrupt));
  }
  return blocks;
}

}  // namespace gpumemd::server
