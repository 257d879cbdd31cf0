// The commands about the daemon as a whole: health, status and end-lease.

#include <algorithm>
#include <thread>

#include "client/cli/commands.h"
#include "client/cli/json.h"
#include "client/cli/snapshot.h"
#include "client/cli/tables.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

// The last answer, once it is a good one, one that waiting cannot mend, or the timeout has passed.
absl::StatusOr<bool> AwaitHealth(const Target& target) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kInterval(20);
  const Clock::time_point deadline = Clock::now() + target.options.timeout;
  ClientOptions options = target.options;
  while (true) {
    absl::StatusOr<bool> serving = Client::CheckHealth(target.address, options);
    const Reason reason = ReasonOf(serving.status());
    const bool may_come =
        serving.ok() ? !*serving : reason == Reason::kUnreachable || reason == Reason::kCancelled;
    options.timeout =
        std::chrono::floor<std::chrono::milliseconds>(deadline - Clock::now()) - kInterval;
    if (!may_come || options.timeout < kInterval) return serving;
    std::this_thread::sleep_for(kInterval);
  }
}

}  // namespace

absl::Status Health(const Target& target, bool wait) {
  ASSIGN_OR_RETURN(const bool serving, wait ? AwaitHealth(target)
                                            : Client::CheckHealth(target.address, target.options));
  const char* status = serving ? "SERVING" : "NOT_SERVING";
  target.json ? PrintJson({{"status", status}}) : PrintLine(status);
  if (serving) return absl::OkStatus();
  return Error(Reason::kUnreachable, "the daemon has lost a device, or is shutting down");
}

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
              {"Holds", FormatCounts(now.usage)}});
  PrintLines(FormatSnapshot(now, nullptr));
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
