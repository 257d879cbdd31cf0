#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "gpumemd/client.h"

namespace gpumemd::internal {

class Transport;

inline bool MeansLeaseGone(Reason reason) {
  return reason == Reason::kLeaseEnded || reason == Reason::kOtherDaemon;
}

inline bool MeansDaemonUnavailable(Reason reason) {
  return reason == Reason::kUnreachable || reason == Reason::kTimeout ||
         reason == Reason::kShuttingDown || reason == Reason::kCancelled ||
         reason == Reason::kDeviceLost;
}

// One lease, and what its daemon said when it granted it. Its const methods are thread-safe.
class Lease {
 public:
  // Opens a lease. Over a Unix socket it lives until Detach, or until this process ends.
  static absl::StatusOr<std::unique_ptr<Lease>> Open(Transport& transport,
                                                     const ClientOptions& options);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  const DaemonInfo& info() const { return info_; }
  const std::string& token() const { return token_; }
  std::chrono::milliseconds ttl() const { return ttl_; }

  void Detach();

 private:
  struct Attachment;

  Lease();

  absl::Status Attach(Transport& transport);

  DaemonInfo info_;
  std::string token_;
  std::chrono::milliseconds ttl_{};
  std::unique_ptr<Attachment> attachment_;
};

}  // namespace gpumemd::internal
