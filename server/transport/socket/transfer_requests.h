#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "server/dispatch/dispatcher.h"

namespace gpumemd::server {

// The requests of one connection to the descriptor socket that are calls of a lease. Each takes the
// whole packet, and sends its reply unless it fails. The slot ends with this object. Not
// thread-safe.
class TransferRequests {
 public:
  TransferRequests(const Dispatcher& dispatcher, int socket)
      : dispatcher_(dispatcher), socket_(socket) {}
  TransferRequests(const TransferRequests&) = delete;
  TransferRequests& operator=(const TransferRequests&) = delete;
  ~TransferRequests();

  absl::Status MakeSlot(std::string_view request);
  absl::Status Copy(std::string_view request);

  // Whether a call has been admitted.
  bool proven() const { return lease_ != nullptr; }

 private:
  // The first call makes the connection one of its lease's, and no other's.
  absl::Status Bind(const std::shared_ptr<Lease>& lease);
  absl::StatusOr<View> Find(const Caller& caller, std::string_view handle) const;

  const Dispatcher& dispatcher_;
  const int socket_;
  std::shared_ptr<Lease> lease_;
  std::optional<View> slot_;
  Ticket slot_export_;
};

}  // namespace gpumemd::server
