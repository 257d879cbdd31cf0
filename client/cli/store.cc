// The commands that make, move, lock, await and remove bundles.

#include <unistd.h>

#include <iostream>

#include "absl/strings/str_replace.h"
#include "client/cli/commands.h"
#include "client/cli/exit_status.h"
#include "client/cli/files.h"
#include "client/cli/interruption.h"
#include "client/cli/json.h"
#include "client/cli/progress_bar.h"
#include "client/cli/tables.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

// People expect a path to mean what it does in their shell.
absl::Status ExplainPath(const absl::Status& status, const std::string& path) {
  const bool refused =
      ReasonOf(status) == Reason::kUnknownFile || ReasonOf(status) == Reason::kPermissionDenied;
  const std::string message = MessageOf(status);
  const bool explained = message.find("--upload") != std::string::npos;
  if (!refused || explained || ::access(path.c_str(), R_OK) != 0) return status;
  return Error(ReasonOf(status),
               "{} (the daemon reads SOURCE beneath its model roots; --upload reads it here)",
               message);
}

absl::StatusOr<LoadResult> LoadStandardInput(const Client& client, const std::string& name,
                                             LoadOptions options) {
  ASSIGN_OR_RETURN(const auto copy, SavedInput::Create(options.stop));
  options.upload = true;
  auto loaded = client.Load(name, copy->path(), options);
  if (loaded.ok()) return loaded;
  const std::string message = MessageOf(loaded.status());
  return Error(ReasonOf(loaded.status()), "{}",
               absl::StrReplaceAll(
                   message, {{Quote(copy->path()), "standard input"}, {copy->folder() + '/', ""}}));
}

// A daemon without a keeper needs no warning.
void WarnIfKeeperIsAway(const Context& context) {
  const auto usage = context.client.GetUsage();
  if (!usage.ok() || usage->keeper != KeeperState::kAway) return;
  const std::string warning =
      "the keeper is away: it gets this change when it is back, or when the daemon stops cleanly; "
      "a crash of the daemon before then can lose it";
  std::cerr << (context.json ? FormatJson({{"warning", warning}}, -1) : "gpumemctl: " + warning)
            << '\n';
}

void PrintChange(const Context& context, bool keeper_has_it, const Json& json,
                 const std::string& line) {
  if (!keeper_has_it) WarnIfKeeperIsAway(context);
  context.json ? PrintJson(json) : PrintLine(line);
}

}  // namespace

absl::Status Put(const Context& context, const Change& change, const std::string& file) {
  ASSIGN_OR_RETURN(const InputFile input, InputFile::Open(file));
  ProgressBar bar;
  const auto show = [&bar](std::uint64_t done, std::uint64_t total) { bar.Show(done, total); };
  ASSIGN_OR_RETURN(
      const Buffer buffer,
      context.client.Upload(input.bytes(), {.device = change.device, .for_bundle = true}, show));
  ASSIGN_OR_RETURN(const BundleInfo info,
                   context.client.Publish(change.name, {{"data", Tensor::Bytes(buffer)}},
                                          {.metadata = {{kKindKey, kFileKind}},
                                           .expected_version = change.expected_version}));
  const std::string rate = bar.Finish(buffer.size());
  PrintChange(
      context, info.kept || info.durable, ToJson(info),
      fmt::format("published {} as version {}: {}{}", Quote(info.name), FormatVersion(info.version),
                  FormatByDevice({{buffer.device(), buffer.size()}}), rate));
  return absl::OkStatus();
}

absl::Status Load(const Context& context, const Change& change, const std::string& path,
                  LoadOptions options) {
  const Interruption interruption;
  ProgressBar bar;
  options.device = change.device;
  options.expected_version = change.expected_version;
  options.progress = [&bar](std::uint64_t done, std::uint64_t total) { bar.Show(done, total); };
  options.stop = interruption.token();
  const auto loaded = path == "-" ? LoadStandardInput(context.client, change.name, options)
                                  : context.client.Load(change.name, path, options);
  if (!loaded.ok()) return options.upload ? loaded.status() : ExplainPath(loaded.status(), path);

  const BundleInfo& info = loaded->bundle;
  const std::string rate = bar.Finish(Total(info.resident_bytes));
  const std::string line =
      loaded->reused ? fmt::format("{} is up to date at version {}", Quote(info.name),
                                   FormatVersion(info.version))
                     : fmt::format("loaded {} as version {}: {} tensor(s), {}{}", Quote(info.name),
                                   FormatVersion(info.version), info.tensor_count,
                                   FormatByDevice(info.resident_bytes), rate);
  Json json = ToJson(info);
  json["reused"] = loaded->reused;
  PrintChange(context, info.kept || info.durable, json, line);
  return absl::OkStatus();
}

absl::Status Move(const Context& context, const Change& change) {
  ASSIGN_OR_RETURN(const BundleInfo info,
                   context.client.Move(change.name, change.device, {change.expected_version}));
  PrintChange(context, info.kept || info.durable, ToJson(info),
              fmt::format("{} now has {}", Quote(info.name), FormatByDevice(info.resident_bytes)));
  return absl::OkStatus();
}

absl::Status Lock(const Context& context, const std::string& name, bool locked) {
  ASSIGN_OR_RETURN(const BundleInfo info,
                   locked ? context.client.Lock(name) : context.client.Unlock(name));
  PrintChange(context, info.kept || info.durable, ToJson(info),
              fmt::format("{} {}", locked ? "locked" : "unlocked", Quote(info.name)));
  return absl::OkStatus();
}

absl::Status Demote(const Context& context, const Change& change, bool to_disk) {
  ASSIGN_OR_RETURN(const BundleInfo info,
                   context.client.Demote(change.name, {to_disk, change.expected_version}));
  PrintChange(context, info.kept || info.durable, ToJson(info),
              fmt::format("{} is in the {} tier", Quote(info.name), TierName(info.tier)));
  return absl::OkStatus();
}

absl::Status Wait(const Context& context, const std::string& name, const WaitArguments& arguments) {
  std::uint64_t after = arguments.after_version;
  if (arguments.next) {
    const auto current = context.client.DescribeBundle(name);
    if (ReasonOf(current.status()) != Reason::kUnknownBundle) RETURN_IF_ERROR(current);
    if (current.ok()) after = current->bundle.version;
  }
  ASSIGN_OR_RETURN(const BundleInfo info,
                   context.client.WaitForVersion(name, after, {.timeout = arguments.timeout}));
  context.json ? PrintJson(ToJson(info))
               : PrintLine(fmt::format("{} is at version {}", Quote(info.name),
                                       FormatVersion(info.version)));
  return absl::OkStatus();
}

absl::Status Remove(const Context& context, const std::vector<std::string>& names,
                    std::optional<std::uint64_t> expected_version) {
  if (expected_version && names.size() > 1) {
    return Error(Reason::kInvalidArgument, "--expected-version goes with one name, not {}",
                 names.size());
  }
  absl::Status failure;
  for (const std::string& name : names) {
    const auto result = context.client.Unpublish(name, {expected_version});
    if (!result.ok()) {
      Report(std::exchange(failure, SuggestNames(context, result.status(), name)), "rm",
             context.json);
      continue;
    }
    PrintChange(context, result->keeper_updated,
                {{"name", name}, {"keeper_updated", result->keeper_updated}},
                "removed " + Quote(name));
  }
  return failure;
}

}  // namespace gpumemd::cli
