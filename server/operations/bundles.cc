#include "server/operations/bundles.h"

#include "server/operations/buffers.h"
#include "server/peers/digest.h"

namespace gpumemd::server {

absl::StatusOr<BundleDigest> GetDigest(Caller& caller, const std::string& name) {
  ASSIGN_OR_RETURN(const auto bundle,
                   BundleChunks::OfCurrent(caller.engine().peers().context(), caller.KeyOf(name)));
  ASSIGN_OR_RETURN(Content::Digests digests, DigestsOf(*bundle, caller.interrupt()));
  return BundleDigest{bundle->bundle().info.version, std::move(digests.of_bundle)};
}

absl::StatusOr<OpenedBundle> Open(Caller& caller, const WakeParams& params) {
  ASSIGN_OR_RETURN(const Resident resident, MakeResident(caller, params));
  const BundleTable::Entry& bundle = resident.bundle;
  bundle->activity->Touch(Activity::Clock::now());
  if (!resident.was_demoted) {
    ++bundle->activity->counters().hits;
    ++caller.lease().tenant().tiers.hits;
  }
  OpenedBundle opened{bundle->CurrentInfo(), bundle->manifest};
  constexpr std::uint64_t kBufferInfoBytes = 192;
  opened.charge = std::make_shared<Charge>(caller.lease().budget());
  RETURN_IF_ERROR(opened.charge->Add(kBufferInfoBytes * bundle->buffers.size()));
  for (const View& buffer : bundle->buffers) {
    absl::StatusOr<BufferInfo> added = AddHandle(caller, buffer);
    if (!added.ok()) {
      for (const BufferInfo& earlier : opened.buffers)
        caller.Remove<View>(earlier.handle).IgnoreError();
      return added.status();
    }
    opened.buffers.push_back(*std::move(added));
  }
  return opened;
}

absl::StatusOr<Claimed> TakeClaim(Caller& caller, const std::string& name,
                                  BundleTable::Deadline deadline) {
  RETURN_IF_ERROR(ValidateBundleName(name));
  ASSIGN_OR_RETURN(auto outcome, caller.engine().bundles().TakeClaim(caller.KeyOf(name), deadline,
                                                                     caller.interrupt()));
  if (const auto* bundle = std::get_if<BundleTable::Entry>(&outcome)) {
    return (*bundle)->CurrentInfo();
  }
  auto* claim = std::get_if<Claim>(&outcome);
  if (claim == nullptr) return Claimed();
  RETURN_IF_ERROR(caller.interrupt()());  // A claim that nobody learns of would hold up all others.
  return caller.Add(std::move(*claim));
}

absl::StatusOr<std::optional<BundleInfo>> WaitForVersion(Caller& caller, const std::string& name,
                                                         std::uint64_t after,
                                                         BundleTable::Deadline deadline) {
  RETURN_IF_ERROR(ValidateBundleName(name));
  ASSIGN_OR_RETURN(const auto bundle, caller.engine().bundles().WaitForVersion(
                                          caller.KeyOf(name), after, deadline, caller.interrupt()));
  return bundle ? std::optional(bundle->CurrentInfo()) : std::nullopt;
}

}  // namespace gpumemd::server
