#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "server/transfer/caller.h"

namespace gpumemd::server {

// ExportRequest documents these.
struct ExportOrder {
  std::vector<std::string_view> handles;
  bool writable = false;
  std::map<std::size_t, std::uint64_t> wanted_offsets = {};
};

struct IssuedTicket {
  std::string id;
  Ticket ticket;
};

// The core of the Export RPC.
absl::StatusOr<IssuedTicket> IssueTicket(Caller& caller, const ExportOrder& order);

}  // namespace gpumemd::server
