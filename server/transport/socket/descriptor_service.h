#pragma once

#include "common/base/unique_fd.h"
#include "common/lender.h"
#include "server/dispatch/dispatcher.h"
#include "server/transport/ring/ring_connection.h"

namespace gpumemd::server {

// Serves the descriptor socket, whose protocol ExportResponse documents. Thread-safe. Its
// destructor waits for the connections to end, which closing the engine makes them do.
class DescriptorService {
 public:
  DescriptorService(Dispatcher& dispatcher, MethodFinder find_method)
      : dispatcher_(dispatcher), find_method_(find_method) {}

  // Serves one connection on the engine's executor, until its client or the engine closes. The
  // mappings and the ring that it has end with it.
  void Serve(UniqueFd socket);

 private:
  Dispatcher& dispatcher_;
  const MethodFinder find_method_;
  // The connections that have a thread, and have shown neither a ticket nor a lease.
  BoundedCounter unproven_;
  const Lender connections_;
};

}  // namespace gpumemd::server
