// A client of an engine, without gRPC.

#pragma once

#include "server/transfer/caller.h"
#include "tests/support/testing.h"

namespace gpumemd::server {

struct Actor {
  explicit Actor(Engine& engine)
      : lease(Must(engine.leases().Open({.tenant = "default"}))),
        caller(engine, *lease, Uninterrupted) {}
  std::shared_ptr<Lease> lease;
  Caller caller;
};

inline absl::Status Write(Caller& caller, const std::string& handle, Bytes data) {
  ASSIGN_OR_RETURN(Upload upload, caller.BeginUpload({handle, 0, data.size()}, {}));
  RETURN_IF_ERROR(upload.Write({&data, 1}, Uninterrupted));
  return upload.Finish();
}

inline absl::StatusOr<ByteVector> Read(Caller& caller, const std::string& handle) {
  ASSIGN_OR_RETURN(Download download, caller.BeginDownload({handle}, {}));
  ByteVector bytes;
  while (!download.done()) {
    ASSIGN_OR_RETURN(const Download::Piece piece, download.Next(Uninterrupted));
    bytes.insert(bytes.end(), piece.bytes.begin(), piece.bytes.end());
  }
  return bytes;
}

}  // namespace gpumemd::server
