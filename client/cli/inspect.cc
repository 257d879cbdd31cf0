// The commands that look at devices and bundles.

#include <fmt/format.h>

#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/json.h"
#include "client/cli/tables.h"
#include "client/cli/tensor_table.h"
#include "common/size.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

std::string Features(const DeviceInfo& device) {
  std::vector<const char*> features;
  if (device.fp64) features.push_back("fp64");
  if (device.bf16) features.push_back("bf16");
  if (device.tensor_cores) features.push_back("tensor-cores");
  if (device.unified_addressing) features.push_back("unified-addressing");
  if (device.managed_memory) features.push_back("managed-memory");
  if (device.vmm_export) features.push_back("vmm-export");
  if (device.pins_shared_memory) features.push_back("pins-shared-memory");
  return fmt::format("{}", fmt::join(features, " "));
}

// `opened` is null for one that is not resident.
Json BundleToJson(const BundleDescription& description, const Bundle* opened) {
  Json json = ToJson(description.bundle);
  json["holders"] = ToJson(description.holders);
  json["metadata"] = description.metadata;
  if (opened == nullptr) return json;
  const Bundle& bundle = *opened;
  Json& files = json["files"] = Json::array();
  for (const auto& [path, file] : bundle.files()) {
    files.push_back({{"path", path}, {"size_bytes", file.layout.size_bytes()}});
  }
  Json& tensors = json["tensors"] = Json::array();
  for (const auto& [name, tensor] : bundle.tensors()) {
    tensors.push_back({{"name", name},
                       {"dtype", DtypeName(tensor.layout.dtype())},
                       {"shape", tensor.layout.shape()},
                       {"strides", tensor.layout.strides()},
                       {"offset_bytes", tensor.layout.offset_bytes()},
                       {"size_bytes", tensor.layout.size_bytes()},
                       {"device", tensor.buffer.device()}});
  }
  return json;
}

void PrintDescription(const BundleDescription& description) {
  PrintTable(BundleTable({description.bundle}));
  PrintTable({{}, {"Published " + FormatTime(description.bundle.published)}});
  if (const std::string& source = description.bundle.source_path; !source.empty()) {
    PrintLine((description.bundle.follows ? "Follows " : "Loaded from ") + source);
  }
  if (!description.holders.empty()) {
    PrintLine("");
    PrintTable(LeaseTable(description.holders));
  }
  if (!description.metadata.empty()) {
    Rows metadata = {{}, {"KEY", "VALUE"}};
    for (const auto& [key, value] : description.metadata) metadata.push_back({key, value});
    PrintTable(metadata);
  }
}

void PrintContents(const Bundle& bundle, bool all) {
  constexpr std::size_t kShortList = 20;
  Rows files = {{}, {"FILE", "SIZE"}};
  for (const auto& [path, file] : bundle.files()) {
    // An empty entry keeps the name of the file that the tensors came from.
    const bool is_weights = path.ends_with(".safetensors") && file.layout.size_bytes() == 0;
    files.push_back({path, is_weights ? "the tensors" : FormatSize(file.layout.size_bytes())});
  }
  if (!bundle.files().empty()) PrintTable(files);

  const bool fold = !all && bundle.tensors().size() > kShortList;
  Rows tensors = TensorTable(bundle.tensors(), fold);
  constexpr std::size_t kMostRows = 50;
  const bool cut = fold && tensors.size() > 1 + kMostRows;
  if (cut) tensors.resize(1 + kMostRows);
  PrintLine("");
  PrintTable(tensors);
  if (fold && tensors.size() <= bundle.tensors().size()) {
    PrintLine(fmt::format("{}--all lists each of the {} tensors.", cut ? "And more. " : "",
                          bundle.tensors().size()));
  }
}

}  // namespace

std::vector<std::string> BundleNames() {
  const auto client = Client::Connect("", {.timeout = std::chrono::seconds(2)});
  const auto bundles = client.ok() ? client->List() : client.status();
  std::vector<std::string> names;
  for (const BundleInfo& info : bundles.value_or(std::vector<BundleInfo>())) {
    names.push_back(Printable(info.name));
  }
  return names;
}

absl::Status SuggestNames(const Context& context, const absl::Status& status,
                          const std::string& name) {
  if (ReasonOf(status) != Reason::kUnknownBundle || name.empty()) return status;
  std::vector<std::string> similar;
  for (const BundleInfo& info : context.client.List().value_or(std::vector<BundleInfo>())) {
    const bool matches = info.name != name && info.name.find(name) != std::string::npos;
    if (matches && similar.size() < 3) similar.push_back(Quote(info.name));
  }
  if (similar.empty()) return status;
  return Error(Reason::kUnknownBundle, "{}; did you mean {}?", MessageOf(status),
               absl::StrJoin(similar, " or "));
}

absl::Status Devices(const Context& context) {
  ASSIGN_OR_RETURN(const auto devices, context.client.ListDevices());
  Rows rows = {{"DEVICE", "NAME", "FREE", "TOTAL", "CC", "SMS", "UUID", "FEATURES"}};
  for (const DeviceInfo& device : devices) {
    const bool is_cuda = device.kind() == "cuda";
    rows.push_back(
        {device.id, device.name, FormatSize(device.free_bytes), FormatSize(device.total_bytes),
         !is_cuda ? "-"
                  : fmt::format("{}.{}", device.compute_capability_major,
                                device.compute_capability_minor),
         !is_cuda ? "-" : std::to_string(device.multiprocessors), device.uuid, Features(device)});
  }
  context.json ? PrintJson(ToJson(devices)) : PrintTable(rows);
  return absl::OkStatus();
}

absl::Status List(const Context& context, const std::string& prefix, bool only_names) {
  ASSIGN_OR_RETURN(const auto bundles, context.client.List(prefix));
  if (!only_names) {
    context.json ? PrintJson(ToJson(bundles)) : PrintTable(BundleTable(bundles));
    return absl::OkStatus();
  }
  Json names = Json::array();
  for (const BundleInfo& info : bundles) names.push_back(info.name);
  if (context.json) {
    PrintJson(names);
  } else {
    for (const BundleInfo& info : bundles) PrintLine(info.name);
  }
  return absl::OkStatus();
}

absl::Status Show(const Context& context, const std::string& name, bool all) {
  // Described before it is opened, so that this command is not among the holders.
  ASSIGN_OR_RETURN(BundleDescription description, context.client.DescribeBundle(name));
  std::optional<Bundle> bundle;
  if (description.bundle.tier == Tier::kDevice) {  // Opening another would wake it.
    ASSIGN_OR_RETURN(bundle, context.client.Open(name));
    if (description.bundle.version != bundle->info().version) {
      description = {bundle->info(), {}, bundle->metadata()};
    }
  }
  if (context.json) {
    PrintJson(BundleToJson(description, bundle ? &*bundle : nullptr));
    return absl::OkStatus();
  }
  PrintDescription(description);
  bundle ? PrintContents(*bundle, all)
         : PrintTable({{}, {"Its tensors are listed while it is resident."}});
  return absl::OkStatus();
}

absl::Status Digest(const Context& context, const std::string& name) {
  ASSIGN_OR_RETURN(const std::string digest, context.client.Digest(name));
  context.json ? PrintJson({{"name", name}, {"digest", digest}}) : PrintLine(digest);
  return absl::OkStatus();
}

}  // namespace gpumemd::cli
