#include "client/cli/tables.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/size.h"

namespace gpumemd::cli {
namespace {

// "now", "45s", "12m", "3h" or "9d".
std::string FormatAge(std::chrono::system_clock::time_point time) {
  const auto age =
      std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now() - time).count();
  for (const auto& [seconds, unit] : {std::pair(86400, 'd'), {3600, 'h'}, {60, 'm'}, {1, 's'}}) {
    if (age >= seconds) return fmt::format("{}{}", age / seconds, unit);
  }
  return "now";
}

std::string List(const std::vector<std::string>& items, std::string_view separator) {
  return items.empty() ? "-" : fmt::format("{}", fmt::join(items, separator));
}

}  // namespace

std::uint64_t Total(const BytesByName& bytes) {
  std::uint64_t total = 0;
  for (const auto& [name, size] : bytes) total += size;
  return total;
}

std::string FormatByDevice(const BytesByName& bytes) {
  std::vector<std::string> parts;
  parts.reserve(bytes.size());
  for (const auto& [device, size] : bytes) parts.push_back(FormatSize(size) + " on " + device);
  return List(parts, ", ");
}

std::string DescribeKeeper(const Usage& usage) {
  std::string text(KeeperStateName(usage.keeper));
  if (usage.keeper == KeeperState::kNone) return text + "; bundles in memory end with the daemon";
  if (usage.keeper == KeeperState::kAway || usage.unkept_bundles > 0) {
    text +=
        fmt::format("; {} unkept bundle(s) would be lost with the daemon", usage.unkept_bundles);
  }
  return text;
}

Rows BundleTable(const std::vector<BundleInfo>& bundles) {
  Rows rows = {{"NAME", "VERSION", "AGE", "SIZE", "DEVICE", "HOLDERS", "TENSORS", "KEPT", "TIER",
                "IDLE", "HITS", "EVICTIONS", "WAKE"}};
  for (const BundleInfo& info : bundles) {
    std::vector<std::string> devices;
    devices.reserve(info.device_bytes.size());
    for (const auto& [device, bytes] : info.device_bytes) devices.push_back(device);
    const std::string kept = info.durable ? "disk" : info.kept ? "yes" : "no";
    const std::string mean_wake =
        info.wakes == 0 ? "-"
                        : fmt::format("{:.3f}s", static_cast<double>(info.wake_us) / 1e6 /
                                                     static_cast<double>(info.wakes));
    rows.push_back({info.name, FormatVersion(info.version), FormatAge(info.published),
                    FormatSize(Total(info.device_bytes)),
                    List(devices, ",") + (info.moved ? " (moved)" : ""),
                    std::to_string(info.holder_count), std::to_string(info.tensor_count), kept,
                    std::string(TierName(info.tier)) + (info.locked ? " (locked)" : ""),
                    FormatAge(info.last_used), std::to_string(info.hits),
                    std::to_string(info.evictions), mean_wake});
  }
  return rows;
}

Rows LeaseTable(std::vector<LeaseInfo> leases) {
  std::ranges::sort(leases, std::greater(), [](const LeaseInfo& lease) {
    return std::pair(std::max(Total(lease.held_bytes), Total(lease.mapped_bytes)), lease.id);
  });
  Rows rows = {{"LEASE", "TENANT", "CLIENT", "HELD", "MAPPED", "HANDLES", "PEER", "OPENED"}};
  for (const LeaseInfo& lease : leases) {
    rows.push_back({std::to_string(lease.id) + (lease.ended ? " (ended)" : ""), lease.tenant,
                    lease.label.empty() ? "-" : lease.label, FormatByDevice(lease.held_bytes),
                    FormatByDevice(lease.mapped_bytes), std::to_string(lease.handles), lease.peer,
                    FormatTime(lease.opened)});
  }
  return rows;
}

}  // namespace gpumemd::cli
