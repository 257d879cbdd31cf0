// Who holds the memory at one moment, as status and top show it.

#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "client/cli/commands.h"
#include "client/cli/json.h"
#include "client/cli/text.h"

namespace gpumemd::cli {

// The daemon as it would be without this command's own lease.
struct Snapshot {
  Usage usage;
  std::chrono::steady_clock::time_point time;
  std::vector<BundleInfo> bundles;
  std::vector<LeaseInfo> leases;
};

absl::StatusOr<Snapshot> TakeSnapshot(const Context& context);
Json SnapshotToJson(const Context& context, const Snapshot& now);

// "2 lease(s), 5 handle(s), 1 bundle(s)".
std::string FormatCounts(const Usage& usage);
// Each table that has more than its heading, cut to `most` rows and after an empty line. With a
// snapshot from `before`, transfers have rates.
Lines FormatSnapshot(Snapshot now, const Snapshot* before, std::size_t most = SIZE_MAX);

}  // namespace gpumemd::cli
