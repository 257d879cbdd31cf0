// Copying a bundle from another daemon.

#include <algorithm>

#include "common/status.h"
#include "server/operations/load_source.h"
#include "server/peers/arrival.h"
#include "server/peers/description.h"
#include "server/peers/digest.h"

namespace gpumemd::server {
namespace {

class PeerSource final : public LoadSource {
 public:
  PeerSource(LoadJob& job, PeerAddress origin, std::string name)
      : job_(job),
        engine_(job.caller.engine()),
        interrupt_(job.caller.interrupt()),
        origin_(std::move(origin)),
        name_(std::move(name)) {}

  absl::Status Open() {
    Backoff backoff(engine_.peers().retry_policy());
    absl::StatusOr<Description> description = Hold();
    for (; !description.ok(); description = Hold())
      RETURN_IF_ERROR(Pause(backoff, description.status()));
    digest_ = description->digest;
    auto plan = PlanCopy(*description, engine_.pools(), job_.params.device, engine_.limits());
    RETURN_IF_ERROR(Annotate(plan.status(), Quote(job_.params.path)));
    plan_ = *std::move(plan);
    manifest_ = {job_.params.metadata, plan_.manifest->tensors};
    manifest_.metadata.insert(plan_.manifest->metadata.begin(), plan_.manifest->metadata.end());
    job_.progress.total_bytes = 0;
    for (const auto& [device, bytes] : plan_.info.device_bytes) job_.progress.total_bytes += bytes;
    return ValidateManifest(manifest_, engine_.limits());
  }

  const Metadata& metadata() const override { return manifest_.metadata; }
  std::string fingerprint() const override { return digest_; }
  bool reliable() const override { return true; }

  bool IsPlacedAlike(const Bundle& bundle) const override {
    const auto pool = &Footprint::Storage::pool;
    return std::ranges::equal(bundle.footprint->storages, plan_.footprint->storages, {}, pool,
                              pool);
  }
  absl::StatusOr<bool> HasTheBytes(const Bundle& /*bundle*/) override { return false; }

  absl::StatusOr<Bundle> Read() override {
    Bundle bundle = std::move(plan_);
    ASSIGN_OR_RETURN(const Blocks blocks, Allocate(*bundle.footprint));
    bundle.SetBuffers(bundle.footprint->Place(blocks, job_.key.tenant));
    ASSIGN_OR_RETURN(
        arrival_, Arrival::Begin(engine_.peers(),
                                 {job_.key, digest_, bundle, UINT64_MAX, *job_.done}, interrupt_));
    RETURN_IF_ERROR(ZeroAround(arrival_->bundle().chunks(), arrival_->bundle().blocks()));
    if (job_.fleet_attempts_left-- > 0) RETURN_IF_ERROR(arrival_->TakeFromFleet(interrupt_));
    RETURN_IF_ERROR(TakeFromOrigin());
    ASSIGN_OR_RETURN(const Content::Digests digests, DigestsOf(arrival_->bundle(), interrupt_));
    if (digests.of_bundle != digest_) {
      return Error(Reason::kUnreachable, "{} arrived with the digest {}, and not {}",
                   Quote(job_.params.path), digests.of_bundle, Quote(digest_));
    }
    hold_ = nullptr;
    if (manifest_.metadata != bundle.manifest->metadata) {
      bundle.manifest = std::make_shared<Manifest>(std::move(manifest_));
      bundle.content = bundle.content->WithoutDigests();
    }
    return bundle;
  }

  void NoteCommitted() override { arrival_->Complete(); }

 private:
  absl::StatusOr<Description> Hold() {
    ASSIGN_OR_RETURN(hold_, engine_.peers().Dial(origin_, job_.key.tenant));
    return hold_->HoldName(name_, interrupt_);
  }

  // Like Backoff::Pause, but also retries if the other daemon is busy or has dropped the version.
  absl::Status Pause(Backoff& backoff, const absl::Status& failure) const {
    const Reason reason = ReasonOf(failure);
    // The other daemon is at its limit on calls from peers.
    if (reason == Reason::kBusy) backoff.NoteThrottled({});
    const bool may_pass = reason == Reason::kBusy || reason == Reason::kAbandoned;
    return backoff.Pause(
        may_pass ? absl::Status(MakeError(Reason::kUnreachable, MessageOf(failure))) : failure,
        interrupt_);
  }

  absl::StatusOr<Blocks> Allocate(const Footprint& footprint) {
    Blocks blocks(footprint.blocks.size());
    const Requester requester{job_.key.tenant};
    for (std::size_t first = 0; first < blocks.size(); ++first) {
      if (blocks[first]) continue;
      const std::shared_ptr<BlockPool>& pool = footprint.blocks[first].pool;
      const auto attempt = [&] {
        return AllocateBlocksIn(pool, footprint, job_.key.tenant, blocks, interrupt_);
      };
      RETURN_IF_ERROR(engine_.evictor().MakeRoom(requester, {pool, footprint.BytesIn(*pool)},
                                                 attempt, interrupt_));
    }
    return blocks;
  }

  absl::Status TakeFromOrigin() {
    Backoff backoff(engine_.peers().retry_policy());
    while (!arrival_->filled()) {
      const std::uint64_t before = *job_.done;
      absl::Status status = arrival_->TakeFrom(origin_, interrupt_);
      if (*job_.done > before) backoff.NoteProgress();
      while (!status.ok()) {
        RETURN_IF_ERROR(Pause(backoff, status));
        // The origin may have restarted, so the version is held anew.
        const absl::StatusOr<Description> now = Hold();
        if (now.ok() && now->digest != digest_) {
          return Error(Reason::kUnreachable, "{} was replaced while it was copied",
                       Quote(job_.params.path));
        }
        status = now.status();
      }
    }
    return absl::OkStatus();
  }

  LoadJob& job_;
  Engine& engine_;
  const Interrupt interrupt_;
  const PeerAddress origin_;
  const std::string name_;

  std::unique_ptr<PeerLink> hold_;
  std::string digest_;
  // Read takes these two. `manifest_` is the origin's, with the metadata that the load adds.
  Bundle plan_;
  Manifest manifest_;
  std::unique_ptr<Arrival> arrival_;
};

}  // namespace

absl::StatusOr<PeerAddress> PeerAddressOf(const SourceUrl& url) {
  ASSIGN_OR_RETURN(const Address address, Address::Parse(url.authority));
  return PeerAddress{address, address.host()};
}

absl::StatusOr<std::unique_ptr<LoadSource>> OpenPeerBundle(LoadJob& job, const SourceUrl& url) {
  RETURN_IF_ERROR(url.ExpectBeneath(job.params.model_roots));
  RETURN_IF_ERROR(
      Annotate(ValidateBundleName(url.path), "the URL of a bundle is gpumemd://HOST:PORT/NAME"));
  ASSIGN_OR_RETURN(PeerAddress origin, PeerAddressOf(url));
  auto source = std::make_unique<PeerSource>(job, std::move(origin), url.path);
  RETURN_IF_ERROR(source->Open());
  return source;
}

}  // namespace gpumemd::server
