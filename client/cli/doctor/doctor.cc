// The doctor command.

#include <algorithm>

#include "client/cli/doctor/checks.h"
#include "client/cli/json.h"
#include "client/cli/text.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

Findings Examine(const Target& target) {
  Findings findings;
  std::optional<Client> client;
  const auto address =
      Address::Parse(target.address.empty() ? DefaultConnectAddress() : target.address);
  if (address.ok()) {
    CheckCredentials(target.options, *address, findings);
    if (!address->is_unix() || CheckSocket(address->path(), findings)) {
      client = CheckDaemon(*address, target.options, findings);
    }
  } else {
    findings.push_back(Finding::Problem("address", MessageOf(address.status()),
                                        "Correct --address or GPUMEMD_ADDRESS."));
  }
  const bool is_local = !address.ok() || address->is_unix();
  CheckGpus(client, is_local, findings);
  if (client) CheckDaemonGpus(*client, findings);
  CheckMemlock(client, findings);
  if (client && is_local) CheckMapping(*client, address->path(), findings);
  return findings;
}

const char* LevelName(Finding::Level level) {
  if (level == Finding::Level::kOk) return "ok";
  return level == Finding::Level::kWarning ? "warning" : "problem";
}

}  // namespace

absl::Status Doctor(const Target& target) {
  const Findings findings = Examine(target);
  Json json = Json::array();
  Rows rows;
  for (const auto& [level, check, text, advice] : findings) {
    json.push_back(
        {{"check", check}, {"level", LevelName(level)}, {"finding", text}, {"advice", advice}});
    rows.push_back({LevelName(level), check, text});
    if (!advice.empty()) rows.push_back({"", "", "-> " + advice});
  }
  target.json ? PrintJson(json) : PrintTable(rows);
  const auto problems = std::ranges::count(findings, Finding::Level::kProblem, &Finding::level);
  if (problems == 0) return absl::OkStatus();
  return Error(Reason::kUnknown, "doctor found {} problem(s)", problems);
}

}  // namespace gpumemd::cli
