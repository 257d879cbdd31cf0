// The commands that tell who holds the memory.

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <thread>

#include "client/cli/commands.h"
#include "client/cli/json.h"
#include "client/cli/tables.h"
#include "common/size.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Lines = std::vector<std::string>;

// The daemon as it would be without this command's own lease.
struct Snapshot {
  Usage usage;
  Clock::time_point time;
  std::vector<BundleInfo> bundles;
  std::vector<LeaseInfo> leases;
};

absl::StatusOr<Snapshot> TakeSnapshot(const Context& context) {
  Snapshot now;
  ASSIGN_OR_RETURN(now.usage, context.client.GetUsage());
  now.time = Clock::now();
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

std::string Counts(const Usage& usage) {
  return fmt::format("{} lease(s), {} handle(s), {} bundle(s)", usage.leases, usage.handles,
                     usage.bundles);
}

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
  Rows rows = {{"STRANDED", "TENANT", "WHY IT IS ONLY IN THE KEEPER"}};
  for (const auto& [tenant, name, cause] : usage.stranded_bundles)
    rows.push_back({name, tenant, cause});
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
    rows.push_back({name, FormatSize(tenant.used_bytes),
                    fmt::format("{} ({})", tenant.bundles, FormatSize(tenant.bundle_bytes)),
                    std::to_string(tenant.leases), Transferred(name, now, before),
                    reserved.empty() ? "-" : reserved});
  }
  return rows;
}

// Each table that has more than its heading, cut to `most` rows and after an empty line.
Lines FormatSnapshot(Snapshot now, const Snapshot* before, std::size_t most = SIZE_MAX) {
  std::ranges::sort(now.bundles, std::greater(), [](const BundleInfo& info) {
    return std::pair(Total(info.resident_bytes), info.version);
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

void PrintLines(const Lines& lines) {
  for (const std::string& line : lines) std::cout << line << '\n';
}

// Replaces the screen in one write, and leaves the terminal in its usual modes.
void Draw(const Lines& title, const Snapshot& now, const Snapshot* before) {
  winsize size{};
  const bool known =
      ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > title.size() + 1;
  const std::size_t room = (known ? size.ws_row : 24) - title.size() - 1;
  Lines lines;
  for (std::size_t most = room; most > 0; most = most * 3 / 4) {
    lines = FormatSnapshot(now, before, most);
    if (lines.size() <= room) break;
  }
  lines.resize(std::min(lines.size(), room));
  lines.insert(lines.begin(), title.begin(), title.end());
  // Home, and no wrapping; each line erases its rest, and the last the rest of the screen.
  std::string screen = "\x1b[H\x1b[?7l";
  for (const std::string& line : lines) screen += line + "\x1b[K\n";
  std::cout << screen + "\x1b[J\x1b[?7h";
}

}  // namespace

absl::Status Status(const Context& context) {
  ASSIGN_OR_RETURN(const Snapshot now, TakeSnapshot(context));
  if (context.json) {
    PrintJson(SnapshotToJson(context, now));
    return absl::OkStatus();
  }
  const DaemonInfo& info = context.client.info();
  PrintTable({{"Daemon", fmt::format("gpumemd {} at {}", info.version, context.client.address())},
              {"Instance", info.instance},
              {"Backend", fmt::format("{} ({})", info.backend, info.backend_reason)},
              {"Tenant", fmt::format("{} ({})", info.tenant, RoleName(info.role))},
              {"Keeper", DescribeKeeper(now.usage)},
              {"Holds", Counts(now.usage)}});
  PrintLines(FormatSnapshot(now, nullptr));
  return absl::OkStatus();
}

absl::Status Top(const Context& context, const TopArguments& arguments) {
  const bool on_terminal = ::isatty(STDOUT_FILENO) != 0;
  const std::uint64_t count = arguments.count.value_or(on_terminal ? UINT64_MAX : 1);
  std::optional<Snapshot> last;
  for (std::uint64_t frame = 0; frame < count && std::cout.flush(); ++frame) {
    if (last) std::this_thread::sleep_until(last->time + arguments.interval);
    ASSIGN_OR_RETURN(Snapshot now, TakeSnapshot(context));
    const Snapshot* before = last ? &*last : nullptr;
    const Lines title = {
        Printable(fmt::format("gpumemd at {}: {}", context.client.address(), Counts(now.usage))),
        "Keeper: " + DescribeKeeper(now.usage)};
    if (context.json) {
      std::cout << FormatJson(SnapshotToJson(context, now), -1) << '\n';
    } else if (on_terminal) {
      Draw(title, now, before);
    } else {
      if (last) PrintLine("");
      PrintLines(title);
      PrintLines(FormatSnapshot(now, before));
    }
    last = std::move(now);
  }
  return absl::OkStatus();
}

absl::Status EndLease(const Context& context, std::uint64_t id) {
  RETURN_IF_ERROR(context.client.EndLease(id));
  ASSIGN_OR_RETURN(const auto leases, context.client.ListLeases());
  const auto rest = std::ranges::find(leases, id, &LeaseInfo::id);
  const BytesByName mapped = rest == leases.end() ? BytesByName() : rest->mapped_bytes;
  if (context.json) {
    PrintJson({{"id", id}, {"mapped_bytes", mapped}});
  } else if (Total(mapped) == 0) {
    PrintLine(fmt::format("ended lease {}", id));
  } else {
    PrintLine(fmt::format("ended lease {}; {} stays mapped until {} unmaps it or exits", id,
                          FormatByDevice(mapped), Quote(rest->label)));
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::cli
