#pragma once

#include <string>
#include <string_view>

#include "server/engine/engine.h"

namespace gpumemd::server {

// AllocateRequest documents these.
struct StorageOptions {
  bool pinned = false;
  bool staging = false;
  bool dedicated = false;
  bool for_bundle = false;
};

// One call of a lease, as the functions of server/operations see it: it finds the objects that the
// call may use, and makes new ones. Not thread-safe, but a lease may have many callers at once.
class Caller {
 public:
  // All three must outlive the caller.
  Caller(Engine& engine, Lease& lease, Interrupt interrupt)
      : engine_(engine), lease_(lease), interrupt_(interrupt) {}

  Engine& engine() const { return engine_; }
  Lease& lease() const { return lease_; }
  Interrupt interrupt() const { return interrupt_; }
  // What the call makes is remembered under this number, for Abandon.
  void set_sequence_number(std::uint64_t number) { sequence_number_ = number; }

  // Gives the lease an object, and returns its id.
  template <typename T>
  absl::StatusOr<std::string> Add(T object) {
    return lease_.objects().Add(std::move(object), sequence_number_);
  }
  // An object of the lease's own.
  template <typename T>
  absl::StatusOr<T> Find(std::string_view text) const {
    ASSIGN_OR_RETURN(const Id id, ParseOwn(text, kKindOf<T>));
    absl::StatusOr<T> found = lease_.objects().Find<T>(id.secret);
    if (!found.ok()) RETURN_IF_ERROR(lease_.status());
    return found;
  }
  // An object of any of the tenant's leases.
  template <typename T>
  absl::StatusOr<T> FindInTenant(std::string_view text) const {
    ASSIGN_OR_RETURN(const Id id, Id::Parse(text, kKindOf<T>, lease_.token().instance));
    if (const std::shared_ptr<Lease> owner = OwnerOf(id))
      return owner->objects().Find<T>(id.secret);
    return Error(Reason::kUnknownHandle, "the {}'s lease has ended", KindName(id.kind));
  }
  // Ends an object of the lease's own, unless it has ended.
  template <typename T>
  absl::Status Remove(std::string_view text) {
    ASSIGN_OR_RETURN(const Id id, ParseOwn(text, kKindOf<T>));
    lease_.objects().Remove<T>(id.secret);
    return absl::OkStatus();
  }
  // Ends all that an earlier call made.
  absl::Status Abandon(std::uint64_t call);
  // Fails unless the id is of this lease.
  absl::StatusOr<Id> ParseOwn(std::string_view text, Id::Kind kind) const;
  // Empty text means the default streams, which have no device.
  absl::StatusOr<UserStream> FindStream(std::string_view stream) const;

  // Evicts bundles if the device lacks room.
  absl::StatusOr<View> NewStorage(std::uint64_t size, std::string_view device,
                                  StorageOptions options = {});

  BundleTable::Key KeyOf(const std::string& name) const { return {lease_.options().tenant, name}; }
  void Count(Transfer kind, std::uint64_t bytes) const {
    lease_.tenant().transferred(kind) += bytes;
  }

 private:
  // The lease that `id` is from. Null if it has ended, and another tenant's is as good as ended.
  std::shared_ptr<Lease> OwnerOf(const Id& id) const;

  Engine& engine_;
  Lease& lease_;
  Interrupt interrupt_;
  std::uint64_t sequence_number_ = 0;
};

}  // namespace gpumemd::server
