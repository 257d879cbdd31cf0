#pragma once

#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "server/engine/engine.h"

namespace gpumemd::server {

// The requests about tickets of one connection to the descriptor socket. Each sends its reply
// unless it fails. The mappings end with this object. Not thread-safe.
class MappingRequests {
 public:
  MappingRequests(Engine& engine, int socket) : engine_(engine), socket_(socket) {}
  MappingRequests(const MappingRequests&) = delete;
  MappingRequests& operator=(const MappingRequests&) = delete;
  ~MappingRequests();

  absl::Status SendLocks(const std::string& ticket);
  absl::Status Map(const std::string& ticket);
  absl::Status Release(const std::string& ticket);

  // Whether a ticket has been redeemed.
  bool proven() const { return tenant_ != nullptr; }

 private:
  struct Mapping {
    Ticket ticket;
    std::shared_ptr<void> log_entry;
  };

  // The first ticket makes the connection one of its tenant's.
  absl::StatusOr<Ticket> Redeem(const std::string& id);

  Engine& engine_;
  const int socket_;
  Tenant* tenant_ = nullptr;
  absl::flat_hash_map<std::string, Mapping> mappings_;
};

}  // namespace gpumemd::server
