#include "server/engine/caller.h"

namespace gpumemd::server {

std::shared_ptr<Lease> Caller::OwnerOf(const Id& id) const {
  std::shared_ptr<Lease> owner = engine_.leases().Find(id.lease);
  return owner && owner->options().tenant == lease_.options().tenant ? owner : nullptr;
}

absl::StatusOr<Id> Caller::ParseOwn(std::string_view text, Id::Kind kind) const {
  ASSIGN_OR_RETURN(const Id id, Id::Parse(text, kind, lease_.token().instance));
  if (id.lease == lease_.token().lease) return id;
  if (!OwnerOf(id)) {
    return Error(Reason::kOtherLease, "the {} belonged to another lease, and ended with it",
                 KindName(kind));
  }
  return Error(Reason::kOtherLease, "the {} belongs to another lease{}", KindName(kind),
               kind == Id::Kind::kHandle ? "; Retain it to get one of your own" : "");
}

absl::StatusOr<UserStream> Caller::FindStream(std::string_view stream) const {
  if (stream.empty()) return UserStream{nullptr, lease_.default_timeline()};
  return Find<UserStream>(stream);
}

absl::StatusOr<View> Caller::NewStorage(std::uint64_t size, std::string_view device,
                                        StorageOptions options) {
  ASSIGN_OR_RETURN(const auto pool, engine_.pools().FindPool(device, options.pinned));
  if (lease_.options().read_only && !options.staging) {
    return Error(Reason::kPermissionDenied, "read-only credentials cannot allocate memory");
  }
  ASSIGN_OR_RETURN(auto arena, lease_.objects().ArenaFor(pool, options.for_bundle));
  if (options.dedicated) arena = std::make_shared<Arena>(pool, lease_.objects().account());
  std::shared_ptr<Storage> storage;
  const auto create = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(storage, Storage::Create(arena, size, options.staging, lease_.budget(),
                                              *lease_.default_timeline(), interrupt_));
    return absl::OkStatus();
  };
  absl::Status status;
  // Pinned staging evicts no bundle, as transfers can do without it. Nor does a read-only lease.
  if (options.staging && (options.pinned || lease_.options().read_only)) {
    status = create();
    if (ReasonOf(status) == Reason::kOutOfMemory && engine_.inherited_mappings().DropEnded()) {
      status = create();
    }
  } else {
    status =
        engine_.evictor().MakeRoom({lease_.options().tenant}, {pool, size}, create, interrupt_);
  }
  RETURN_IF_ERROR(status);
  return View(std::move(storage));
}

absl::Status Caller::Abandon(std::uint64_t call) {
  if (call == 0) return Error(Reason::kInvalidArgument, "no call has the sequence number 0");
  lease_.objects().Abandon(call);
  return absl::OkStatus();
}

}  // namespace gpumemd::server
