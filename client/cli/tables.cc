#include "client/cli/tables.h"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>

#include "common/size.h"

namespace gpumemd::cli {
namespace {

std::string FormatTime(std::chrono::system_clock::time_point time) {
  const std::time_t seconds = std::chrono::system_clock::to_time_t(time);
  std::tm local{};
  ::localtime_r(&seconds, &local);
  return fmt::format("{:%Y-%m-%d %H:%M:%S}", local);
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
  if (usage.keeper == KeeperState::kNone) return text + "; bundles end with the daemon";
  if (usage.keeper == KeeperState::kAway || usage.unkept_bundles > 0) {
    text +=
        fmt::format("; {} unkept bundle(s) would be lost with the daemon", usage.unkept_bundles);
  }
  return text;
}

Rows BundleTable(const std::vector<BundleInfo>& bundles) {
  Rows rows = {{"NAME", "VERSION", "SIZE", "DEVICE", "HOLDERS", "TENSORS", "KEPT", "PUBLISHED"}};
  for (const BundleInfo& info : bundles) {
    std::vector<std::string> devices;
    devices.reserve(info.resident_bytes.size());
    for (const auto& [device, bytes] : info.resident_bytes) devices.push_back(device);
    rows.push_back({info.name, std::to_string(info.version), FormatSize(Total(info.resident_bytes)),
                    List(devices, ",") + (info.moved ? " (moved)" : ""),
                    std::to_string(info.holder_count), std::to_string(info.tensor_count),
                    info.kept ? "yes" : "no", FormatTime(info.published)});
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
