#pragma once

#include <memory>

#include "common/unique_fd.h"
#include "server/transfer/engine.h"

namespace gpumemd::server {

// Serves the descriptor socket, whose protocol ExportResponse documents. Thread-safe.
class DescriptorService {
 public:
  explicit DescriptorService(Engine& engine) : engine_(engine) {}

  // Serves one connection on the engine's executor, until its client or the engine closes. The
  // mappings that it made end with it.
  void Serve(UniqueFd socket) const;

 private:
  Engine& engine_;
  // The connections that have a thread, and have not redeemed a ticket.
  const std::shared_ptr<Tally> unproven_ = std::make_shared<Tally>();
};

}  // namespace gpumemd::server
