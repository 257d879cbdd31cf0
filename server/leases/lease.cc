#include "server/leases/lease.h"

#include "common/status.h"

namespace gpumemd::server {
namespace {

// Each KeepLease call holds a thread. A client has several if it reconnects before the daemon has
// noticed that its old connection is gone.
constexpr std::uint64_t kMaxAttachments = 16;

}  // namespace

Lease::Lease(Id token, LeaseOptions options, Tenant& tenant, const Dependencies& dependencies)
    : token_(token),
      options_(std::move(options)),
      tenant_(tenant),
      limits_(dependencies.limits),
      budget_(Budget::ShareOf(dependencies.budgets.Of(options_.tenant), "the lease")),
      holder_(std::make_shared<Holder>(LeaseInfo{.id = token.lease,
                                                 .tenant = options_.tenant,
                                                 .label = options_.label,
                                                 .peer = options_.peer,
                                                 .opened = std::chrono::system_clock::now()})),
      default_timeline_(
          std::make_shared<Timeline>(dependencies.default_device, dependencies.executor, budget_)),
      objects_(token, {options_.tenant, options_.read_only}, limits_, budget_, holder_) {}

void Lease::Unhold() {
  Renew();
  --holds_;
}

Lease::Clock::time_point Lease::Expiry(Clock::time_point now) const {
  return (holds_ == 0 ? renewed_.load() : now) + options_.ttl;
}

absl::Status Lease::Attach() {
  if (!attachments_.Add(kMaxAttachments)) {
    return LimitReached("lease", kMaxAttachments, "KeepLease calls");
  }
  return absl::OkStatus();
}

bool Lease::Detach() {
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
  objects_.Close(reason);
}

absl::Status Lease::Synchronize(Interrupt interrupt) {
  std::vector<std::shared_ptr<Timeline>> timelines = objects_.Timelines();
  timelines.insert(timelines.begin(), default_timeline_);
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
