// The tables that several commands show.

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "client/cli/text.h"
#include "gpumemd/info.h"

namespace gpumemd::cli {

using BytesByName = std::map<std::string, std::uint64_t>;

std::uint64_t Total(const BytesByName& bytes);
// "1 GiB on cuda:0, 2 MiB on cpu:0", or "-".
std::string FormatByDevice(const BytesByName& bytes);

// "away; 2 unkept bundle(s) would be lost with the daemon".
std::string DescribeKeeper(const Usage& usage);

Rows BundleTable(const std::vector<BundleInfo>& bundles);
// Those that hold most come first.
Rows LeaseTable(std::vector<LeaseInfo> leases);

}  // namespace gpumemd::cli
