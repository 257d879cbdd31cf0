#include "client/cli/snapshot.h"

#include <algorithm>

#include "client/cli/tables.h"
#include "common/size.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

Rows DeviceTable(const Usage& usage) {
  Rows rows = {{"DEVICE", "USED", "RESERVED", "LIMIT", "EXPORTED", "PINNED", "CACHED"}};
  for (const auto& [name, device] : usage.devices) {
    rows.push_back({name, FormatSize(device.used_bytes), FormatSize(device.reserved_bytes),
                    FormatSize(device.limit_bytes), FormatSize(device.exported_bytes),
                    FormatSize(device.pinned_bytes), FormatSize(device.cached_bytes)});
  }
  return rows;
}

Rows StrandedTable(const Usage& usage) {
  Rows rows = {{"STRANDED", "TENANT", "WHY IT CANNOT BE OPENED"}};
  for (const auto& [tenant, name, cause] : usage.stranded_bundles) {
    rows.push_back({name, tenant, cause});
  }
  return rows;
}

// Since the daemon started; or as a rate, since `before`.
std::string Transferred(const std::string& tenant, const Snapshot& now, const Snapshot* before) {
  const std::uint64_t total = Total(now.usage.tenants.at(tenant).transferred_bytes);
  if (before == nullptr) return FormatSize(total);
  const auto found = before->usage.tenants.find(tenant);
  const std::uint64_t earlier =
      found == before->usage.tenants.end() ? 0 : Total(found->second.transferred_bytes);
  return fmt::format("{} ({})", FormatSize(total),
                     FormatRate(total - std::min(total, earlier), now.time - before->time));
}

Rows TenantTable(const Snapshot& now, const Snapshot* before) {
  Rows rows = {{"TENANT", "USED", "BUNDLES", "LEASES", "TRANSFERRED", "RESERVED"}};
  for (const auto& [name, tenant] : now.usage.tenants) {
    std::string reserved;
    for (const auto& [id, device] : tenant.devices) {
      // Pinned memory has a quota of its own.
      const auto add = [&](std::uint64_t bytes, std::uint64_t limit, const std::string& where) {
        if (bytes == 0) return;
        reserved += fmt::format("{}{} of {} {}", reserved.empty() ? "" : ", ", FormatSize(bytes),
                                FormatSize(limit), where);
      };
      add(device.reserved_bytes - device.pinned_bytes, device.limit_bytes, "on " + id);
      add(device.pinned_bytes, device.pinned_limit_bytes, "pinned on " + id);
    }
    if (tenant.disk_bytes > 0) {
      reserved += fmt::format("{}{} of {} on disk", reserved.empty() ? "" : ", ",
                              FormatSize(tenant.disk_bytes), FormatSize(tenant.disk_limit_bytes));
    }
    rows.push_back({name, FormatSize(tenant.used_bytes),
                    fmt::format("{} ({})", tenant.bundles, FormatSize(tenant.bundle_bytes)),
                    std::to_string(tenant.leases), Transferred(name, now, before),
                    reserved.empty() ? "-" : reserved});
  }
  return rows;
}

}  // namespace

absl::StatusOr<Snapshot> TakeSnapshot(const Context& context) {
  Snapshot now;
  ASSIGN_OR_RETURN(now.usage, context.client.GetUsage());
  now.time = std::chrono::steady_clock::now();
  ASSIGN_OR_RETURN(now.bundles, context.client.List());
  ASSIGN_OR_RETURN(now.leases, context.client.ListLeases());
  const auto own = std::ranges::find_if(now.leases, [&context](const LeaseInfo& lease) {
    return lease.label == context.label && lease.handles == 0;
  });
  if (own != now.leases.end()) {
    --now.usage.leases;
    const auto tenant = now.usage.tenants.find(own->tenant);
    if (tenant != now.usage.tenants.end()) --tenant->second.leases;
    now.leases.erase(own);
  }
  return now;
}

Json SnapshotToJson(const Context& context, const Snapshot& now) {
  Json json = ToJson(context.client.info());
  json["address"] = context.client.address();
  json["usage"] = ToJson(now.usage);
  json["bundles"] = ToJson(now.bundles);
  json["leases"] = ToJson(now.leases);
  return json;
}

std::string FormatCounts(const Usage& usage) {
  return fmt::format("{} lease(s), {} handle(s), {} bundle(s)", usage.leases, usage.handles,
                     usage.bundles);
}

Lines FormatSnapshot(Snapshot now, const Snapshot* before, std::size_t most) {
  std::ranges::sort(now.bundles, std::greater(), [](const BundleInfo& info) {
    return std::tuple(Total(info.resident_bytes), info.last_used, info.version);
  });
  Lines lines;
  for (Rows rows : {DeviceTable(now.usage), TenantTable(now, before), BundleTable(now.bundles),
                    StrandedTable(now.usage), LeaseTable(now.leases)}) {
    const std::size_t count = rows.size() - 1;
    if (count == 0) continue;
    rows.resize(1 + std::min(count, most));
    lines.emplace_back();
    std::ranges::move(FormatTable(rows), std::back_inserter(lines));
    if (count > most) lines.push_back(fmt::format("and {} more", count - most));
  }
  return lines;
}

}  // namespace gpumemd::cli
