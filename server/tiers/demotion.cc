#include "server/tiers/demotion.h"

#include <algorithm>

#include "common/status.h"
#include "server/log/log.h"
#include "server/tiers/disk_tier.h"
#include "server/tiers/host_tier.h"

namespace gpumemd::server {
namespace {

// Copies leave this much of the pinned memory for staging, which evicts nothing.
std::uint64_t HeadroomIn(const BlockPool& pool, const std::string& tenant) {
  return std::min(pool.LimitFor(tenant) / 16, 512 * kMiB) / kBlockBytes * kBlockBytes;
}

absl::Status NoOtherCopy() { return Error(Reason::kBusy, "its other copy has gone meanwhile"); }

}  // namespace

absl::Status Demotion::LeaveDevice(MakeRoom make_room) {
  absl::Status copied = CopyToHost(make_room);
  if (copied.ok()) return DropBuffers();
  const Reason reason = ReasonOf(copied);
  const bool host_is_full = reason == Reason::kOutOfMemory || reason == Reason::kPinningRefused ||
                            reason == Reason::kLimitExceeded;
  if (!host_is_full) return copied;
  if (context_.store != nullptr) return LeaveDeviceForDisk();
  return Annotate(copied, "there is no --state-dir, and host memory has no room");
}

absl::Status Demotion::LeaveDeviceForDisk() {
  RETURN_IF_ERROR(CopyToDisk());
  return DropBuffers();
}

absl::Status Demotion::LeaveHost() {
  ASSIGN_OR_RETURN(BundleTable::Entry bundle, context_.bundles.Get(key_, version_));
  if (!bundle->host) return absl::OkStatus();
  const std::weak_ptr<const void> memory = bundle->host;
  const std::shared_ptr<Activity> activity = bundle->activity;
  const bool resident = bundle->resident();
  bundle.reset();
  if (!resident) RETURN_IF_ERROR(CopyToDisk());
  const auto drop = [this](Bundle& current) {
    current.host = nullptr;
    return current.resident() || (verified_ && current.disk == verified_) ? absl::OkStatus()
                                                                          : NoOtherCopy();
  };
  const auto commit = [&] { return context_.bundles.Update(key_, version_, drop).status(); };
  RETURN_IF_ERROR(resident ? commit() : activity->UnlessPinned(commit));
  AwaitRelease(memory);
  Log(Level::kInfo, "dropped the host copy of {} of tenant {}, which is {}", Quote(key_.name),
      Quote(key_.tenant), resident ? "resident" : "on disk");
  return absl::OkStatus();
}

absl::Status Demotion::CopyToHost(MakeRoom make_room) {
  ASSIGN_OR_RETURN(const BundleTable::Entry bundle, context_.bundles.Get(key_, version_));
  if (bundle->host || !bundle->resident()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto pool, context_.pools.FindPool("cpu", /*pinned=*/true));
  ASSIGN_OR_RETURN(HostCopy copy, PlanHostCopy(*bundle, context_.staging, interrupt_));
  RETURN_IF_ERROR(make_room(pool, PlannedBytes(copy) + HeadroomIn(*pool, key_.tenant)));

  const auto allocate = [&](std::uint64_t size) -> absl::StatusOr<std::shared_ptr<Storage>> {
    const auto arena = std::make_shared<Arena>(pool, Account{key_.tenant});
    ASSIGN_OR_RETURN(auto block, arena->AllocateBlock(size, Uninterrupted));
    return Storage::Adopt(arena, std::move(block), size, /*staging=*/false);
  };
  RETURN_IF_ERROR(WriteHostCopy(*bundle, copy, allocate, context_.staging, interrupt_));
  const auto attach = [&](Bundle& current) {
    current.host = std::make_shared<HostCopy>(std::move(copy));
    return absl::OkStatus();
  };
  return context_.bundles.Update(key_, version_, attach).status();
}

absl::Status Demotion::CopyToDisk() {
  if (context_.store == nullptr) {
    return Error(Reason::kUnsupported, "the daemon has no --state-dir to demote it to");
  }
  ASSIGN_OR_RETURN(const BundleTable::Entry entry, context_.bundles.Get(key_, version_));
  Bundle bundle = *entry;
  if (bundle.disk) {
    const absl::Status intact = VerifyDiskCopy(*context_.store, bundle, interrupt_);
    if (intact.ok()) verified_ = bundle.disk;
    if (ReasonOf(intact) != Reason::kBadFile) return intact;
    Log(Level::kWarning, "writing {} again: {}", Quote(key_.name), MessageOf(intact));
  }
  if (!bundle.resident() && !bundle.host) return NoOtherCopy();
  ASSIGN_OR_RETURN(bundle.disk,
                   WriteDiskCopy(*context_.store, key_, bundle, context_.staging, interrupt_));
  RETURN_IF_ERROR(VerifyDiskCopy(*context_.store, bundle, interrupt_));
  const auto attach = [&](Bundle& current) {
    verified_ = current.disk = bundle.disk;
    return absl::OkStatus();
  };
  return context_.bundles.Update(key_, version_, attach).status();
}

absl::Status Demotion::DropBuffers() {
  ASSIGN_OR_RETURN(BundleTable::Entry bundle, context_.bundles.Get(key_, version_));
  if (!bundle->resident()) return absl::OkStatus();
  const std::weak_ptr<const void> memory = bundle->residence;
  const auto drop = [this](Bundle& current) -> absl::Status {
    if (current.in_use() || current.info.locked) return Error(Reason::kBusy, "it is in use");
    current.DropBuffers();
    return current.host || (verified_ && current.disk == verified_) ? absl::OkStatus()
                                                                    : NoOtherCopy();
  };
  const std::shared_ptr<Activity> activity = bundle->activity;
  RETURN_IF_ERROR(activity->UnlessPinned([&]() -> absl::Status {
    ASSIGN_OR_RETURN(bundle, context_.bundles.Update(key_, version_, drop));
    return absl::OkStatus();
  }));
  AwaitRelease(memory);
  ++activity->counters().evictions;
  ++context_.leases.TenantNamed(key_.tenant).tiers.evictions;
  const std::chrono::duration<double> time = Activity::Clock::now() - start_;
  Log(Level::kInfo, "evicted {} of tenant {} to {} in {:.3f} s", Quote(key_.name),
      Quote(key_.tenant), TierName(bundle->tier()), time.count());
  return absl::OkStatus();
}

void Demotion::AwaitRelease(const std::weak_ptr<const void>& memory) const {
  const auto deadline = Activity::Clock::now() + std::chrono::seconds(10);
  PollUntil(interrupt_, [&] {
    return memory.expired() || Activity::Clock::now() > deadline;
  }).IgnoreError();
}

}  // namespace gpumemd::server
