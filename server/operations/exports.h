#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/engine/caller.h"

namespace gpumemd::server {

// The protocol's message WantedPlace documents these.
struct WantedPlace {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::uint32_t block = 0;
  std::uint64_t block_size = 0;
  std::uint64_t block_offset = 0;
};

// ExportRequest documents these.
struct ExportParams {
  std::vector<std::string_view> handles;
  bool writable = false;
  std::vector<WantedPlace> wanted_places = {};
};

struct IssuedTicket {
  std::string id;
  Ticket ticket;
};

// The core of the Export RPC.
absl::StatusOr<IssuedTicket> IssueTicket(Caller& caller, const ExportParams& params);

}  // namespace gpumemd::server
