#pragma once

#include "common/base/unique_fd.h"
#include "common/lender.h"
#include "server/dispatch/dispatcher.h"

namespace gpumemd::server {

// Serves the descriptor socket, whose protocol ExportResponse documents. Thread-safe. Its
// destructor waits for the connections to end, which closing the engine makes them do.
class DescriptorService {
 public:
  explicit DescriptorService(Dispatcher& dispatcher) : dispatcher_(dispatcher) {}

  // Serves one connection on the engine's executor, until its client or the engine closes. The
  // mappings and the slot that it has end with it.
  void Serve(UniqueFd socket);

 private:
  Dispatcher& dispatcher_;
  // The connections that have a thread, and have shown neither a ticket nor a lease.
  BoundedCounter unproven_;
  const Lender connections_;
};

}  // namespace gpumemd::server
