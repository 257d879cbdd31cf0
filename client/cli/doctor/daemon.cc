// Whether the daemon answers, and what it makes of this client.

#include <fmt/format.h>

#include "client/cli/doctor/checks.h"
#include "client/cli/tables.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

Finding Diagnose(const Address& address, const ClientOptions& options,
                 const absl::Status& refusal) {
  const std::string message = MessageOf(refusal);
  switch (ReasonOf(refusal)) {
    case Reason::kUnreachable:
    case Reason::kTimeout:
      return Finding::Problem("daemon", message,
                              address.is_unix()
                                  ? "See the daemon's log, and restart it if it hangs."
                                  : "Check that gpumemd has --listen for this address, and that no "
                                    "firewall is between. "
                                    "Use --tls or --ca if, and only if, it has --tls-cert.");
    case Reason::kUnauthenticated:
      // Health needs no credentials, so it tells a refused token from a failed handshake.
      if (Client::CheckHealth(address.ToString(), options).ok()) {
        return Finding::Problem("credentials", message,
                                "Give --token-file, or --cert and --key, that the daemon's tenants "
                                "file lists. It holds a token as its SHA-256.");
      }
      return Finding::Problem(
          "tls", message,
          "Give --ca the authority that signed the daemon's certificate, and --server-name a name "
          "in it. A daemon with --tls-client-ca also needs --cert and --key.");
    case Reason::kDeviceLost:
    case Reason::kShuttingDown:
      return Finding::Problem("daemon", message, "See the daemon's log, and start it again.");
    case Reason::kLimitExceeded:
      return Finding::Problem("daemon", message, "End idle clients, or raise the daemon's limit.");
    default:
      return Finding::Problem("credentials", message,
                              "Correct the credential options, or their GPUMEMD_ variables.");
  }
}

void CheckKeeper(const Usage& usage, Findings& findings) {
  const std::string text = DescribeKeeper(usage);
  if (usage.keeper == KeeperState::kAway) {
    findings.push_back(
        Finding::Problem("keeper", text,
                         "Start gpumemd-keeper as the daemon's user, with --listen at the daemon's "
                         "--keeper path. The daemon refills it, so leave that running."));
  } else if (usage.keeper == KeeperState::kAttached && usage.unkept_bundles > 0) {
    findings.push_back(Finding::Warning("keeper", text, "If this lasts, see the daemon's log."));
  } else {
    findings.push_back(Finding::Ok("keeper", text));
  }
  for (const auto& [tenant, name, cause] : usage.stranded_bundles) {
    findings.push_back(Finding::Warning(
        "keeper", fmt::format("{} of tenant {} is stranded: {}", Quote(name), Quote(tenant), cause),
        "Mend the cause and restart the daemon, publish it again, or free what it takes with "
        "`gpumemctl rm` as that tenant."));
  }
}

}  // namespace

std::optional<Client> CheckDaemon(const Address& address, const ClientOptions& options,
                                  Findings& findings) {
  const auto client = Client::Connect(address.ToString(), options);
  if (!client.ok()) {
    findings.push_back(Diagnose(address, options, client.status()));
    return std::nullopt;
  }
  const DaemonInfo& info = client->info();
  const std::string daemon = fmt::format("gpumemd {} at {}, backend {} ({})", info.version,
                                         client->address(), info.backend, info.backend_reason);
  findings.push_back(Client::CheckHealth(address.ToString(), options).value_or(false)
                         ? Finding::Ok("daemon", daemon)
                         : Finding::Problem("daemon", daemon + " is not serving",
                                            "See the daemon's log, and start it again."));
  findings.push_back(
      Finding::Ok("credentials", fmt::format("tenant {}, {}", info.tenant, RoleName(info.role))));
  findings.push_back(
      info.model_roots.empty()
          ? Finding::Warning("models", "there is no model root to load from",
                             "Start gpumemd with --model-root DIR, or load with --upload.")
          : Finding::Ok("models", fmt::format("loads from {}", fmt::join(info.model_roots, ", "))));
  if (const auto usage = client->GetUsage(); usage.ok()) CheckKeeper(*usage, findings);
  return *client;
}

}  // namespace gpumemd::cli
