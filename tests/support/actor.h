// A client of an engine, without gRPC.

#pragma once

#include <future>
#include <optional>

#include "server/engine/caller.h"
#include "server/operations/copies.h"
#include "tests/support/testing.h"

namespace gpumemd::server {

struct Actor {
  explicit Actor(Engine& engine)
      : lease(Must(engine.leases().Open({.tenant = "default"}))),
        caller(engine, *lease, Uninterrupted) {
    lease->Hold();  // No calls renew the lease, and a test may outlast its TTL.
  }

  std::shared_ptr<Lease> lease;
  Caller caller;
};

// Holds up streams until it is opened or destroyed.
class Gate {
 public:
  // An empty `stream` means the default ones.
  void Block(Caller& caller, std::string_view stream) const {
    const auto wait = [opened = opened_](Stream&) {
      opened.wait();
      return absl::OkStatus();
    };
    const UserStream found = Must(caller.FindStream(stream));
    Device* device = found.device ? found.device : Must(caller.engine().pools().FindDevice({}));
    ASSERT_OK(found.timeline->Submit(*device, {.issue = wait, .slow = true}));
  }
  void Open() { closed_.reset(); }

 private:
  std::optional<std::promise<void>> closed_{std::in_place};
  std::shared_future<void> opened_ = closed_->get_future();
};

inline absl::Status Write(Caller& caller, const std::string& handle, Bytes data) {
  ASSIGN_OR_RETURN(Upload upload, BeginUpload(caller, {handle, 0, data.size()}, {}));
  RETURN_IF_ERROR(upload.Write({&data, 1}, Uninterrupted));
  return upload.Finish();
}

inline absl::StatusOr<ByteVector> Read(Caller& caller, const Extent& extent,
                                       std::string_view stream = {}) {
  ASSIGN_OR_RETURN(Download download, BeginDownload(caller, extent, stream));
  ByteVector bytes;
  while (!download.done()) {
    ASSIGN_OR_RETURN(const Download::Piece piece, download.Next(Uninterrupted));
    bytes.insert(bytes.end(), piece.bytes.begin(), piece.bytes.end());
  }
  return bytes;
}

}  // namespace gpumemd::server
