// The commands that only look.

#include <fmt/chrono.h>
#include <fmt/format.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/fields.h"
#include "common/size.h"
#include "common/status.h"

#define JSON_FIELD(field) json[#field] = plain.field;

namespace gpumemd::cli {
namespace {

Json ToJson(const DeviceInfo& plain) {
  Json json;
  GPUMEMD_DEVICE_FIELDS(JSON_FIELD)
  return json;
}

Json ToJson(const MemoryUsage& plain) {
  Json json;
  GPUMEMD_MEMORY_FIELDS(JSON_FIELD)
  return json;
}

Json ToJson(const DeviceUsage& plain) {
  Json json = ToJson(static_cast<const MemoryUsage&>(plain));
  GPUMEMD_DEVICE_USAGE_FIELDS(JSON_FIELD)
  return json;
}

Json ToJson(const Usage& plain) {
  Json json = ToJson(static_cast<const MemoryUsage&>(plain));
  GPUMEMD_USAGE_FIELDS(JSON_FIELD)
  json["devices"] = json["tenants"] = Json::object();
  for (const auto& [device, usage] : plain.devices) json["devices"][device] = ToJson(usage);
  for (const auto& [tenant, usage] : plain.tenants) json["tenants"][tenant] = ToJson(usage);
  return json;
}

Json ToJson(const Limits& plain) {
  Json json;
  GPUMEMD_LIMITS_FIELDS(JSON_FIELD)
  return json;
}

Json ToJson(const DaemonInfo& plain) {
  Json json;
  GPUMEMD_DAEMON_FIELDS(JSON_FIELD)
  json["limits"] = ToJson(plain.limits);
  return json;
}

std::string Features(const DeviceInfo& device) {
  std::vector<const char*> features;
  if (device.fp64) features.push_back("fp64");
  if (device.bf16) features.push_back("bf16");
  if (device.tensor_cores) features.push_back("tensor-cores");
  if (device.unified_addressing) features.push_back("unified-addressing");
  if (device.managed_memory) features.push_back("managed-memory");
  if (device.vmm_export) features.push_back("vmm-export");
  return fmt::format("{}", fmt::join(features, " "));
}

Rows DescribeBundles(const std::vector<BundleInfo>& bundles) {
  Rows rows = {{"NAME", "VERSION", "SIZE", "DEVICE", "TENSORS", "PUBLISHED"}};
  for (const BundleInfo& info : bundles) {
    std::uint64_t size = 0;
    std::vector<std::string> devices;
    for (const auto& [device, bytes] : info.resident_bytes) {
      size += bytes;
      devices.push_back(device);
    }
    const std::time_t published = std::chrono::system_clock::to_time_t(info.published);
    rows.push_back({info.name, std::to_string(info.version), FormatSize(size),
                    fmt::format("{}", fmt::join(devices, ",")), std::to_string(info.tensor_count),
                    fmt::format("{:%Y-%m-%d %H:%M:%S}", fmt::localtime(published))});
  }
  return rows;
}

}  // namespace

absl::Status Devices(const Context& context) {
  ASSIGN_OR_RETURN(const auto devices, context.client.ListDevices());
  Json json = Json::array();
  Rows rows = {{"DEVICE", "NAME", "FREE", "TOTAL", "CC", "SMS", "UUID", "FEATURES"}};
  for (const DeviceInfo& device : devices) {
    json.push_back(ToJson(device));
    rows.push_back({device.id, device.name, FormatSize(device.free_bytes),
                    FormatSize(device.total_bytes),
                    device.is_cpu() ? "-"
                                    : fmt::format("{}.{}", device.compute_capability_major,
                                                  device.compute_capability_minor),
                    device.is_cpu() ? "-" : std::to_string(device.multiprocessors), device.uuid,
                    Features(device)});
  }
  context.json ? PrintJson(json) : PrintTable(rows);
  return absl::OkStatus();
}

absl::Status Status(const Context& context) {
  ASSIGN_OR_RETURN(Usage usage, context.client.GetUsage());
  --usage.leases;  // This command's own.
  const DaemonInfo& info = context.client.info();
  if (context.json) {
    Json json = ToJson(info);
    json["address"] = context.client.address();
    json["usage"] = ToJson(usage);
    PrintJson(json);
    return absl::OkStatus();
  }
  PrintTable({{"Daemon", fmt::format("gpumemd {} at {}", info.version, context.client.address())},
              {"Instance", info.instance},
              {"Backend", fmt::format("{} ({})", info.backend, info.backend_reason)},
              {"Holds", fmt::format("{} lease(s), {} handle(s), {} bundle(s)", usage.leases,
                                    usage.handles, usage.bundles)}});
  Rows rows = {{}, {"DEVICE", "USED", "RESERVED", "LIMIT", "EXPORTED", "PINNED", "CACHED"}};
  for (const auto& [name, device] : usage.devices) {
    rows.push_back({name, FormatSize(device.used_bytes), FormatSize(device.reserved_bytes),
                    FormatSize(device.limit_bytes), FormatSize(device.exported_bytes),
                    FormatSize(device.pinned_bytes), FormatSize(device.cached_bytes)});
  }
  PrintTable(rows);
  return absl::OkStatus();
}

absl::Status List(const Context& context, const std::string& prefix) {
  ASSIGN_OR_RETURN(const auto bundles, context.client.List(prefix));
  Json json = Json::array();
  for (const BundleInfo& info : bundles) json.push_back(cli::ToJson(info));
  context.json ? PrintJson(json) : PrintTable(DescribeBundles(bundles));
  return absl::OkStatus();
}

absl::Status Show(const Context& context, const std::string& name) {
  ASSIGN_OR_RETURN(const Bundle bundle, context.client.Open(name));
  if (context.json) {
    Json json = cli::ToJson(bundle.info());
    json["metadata"] = bundle.metadata();
    Json& tensors = json["tensors"] = Json::array();
    for (const auto& [tensor_name, tensor] : bundle.tensors()) {
      tensors.push_back({{"name", tensor_name},
                         {"dtype", DtypeName(tensor.layout.dtype())},
                         {"shape", tensor.layout.shape()},
                         {"strides", tensor.layout.strides()},
                         {"size_bytes", tensor.layout.size_bytes()},
                         {"device", tensor.buffer.device()}});
    }
    PrintJson(json);
    return absl::OkStatus();
  }
  PrintTable(DescribeBundles({bundle.info()}));
  if (!bundle.metadata().empty()) {
    Rows metadata = {{}, {"KEY", "VALUE"}};
    for (const auto& [key, value] : bundle.metadata()) metadata.push_back({key, value});
    PrintTable(metadata);
  }
  Rows tensors = {{}, {"TENSOR", "DTYPE", "SHAPE", "SIZE", "DEVICE"}};
  for (const auto& [tensor_name, tensor] : bundle.tensors()) {
    tensors.push_back({tensor_name, std::string(DtypeName(tensor.layout.dtype())),
                       fmt::format("[{}]", fmt::join(tensor.layout.shape(), ", ")),
                       FormatSize(tensor.layout.size_bytes()), tensor.buffer.device()});
  }
  PrintTable(tensors);
  return absl::OkStatus();
}

absl::Status Health(const std::string& address, const ClientOptions& options, bool json) {
  ASSIGN_OR_RETURN(const bool serving, Client::CheckHealth(address, options));
  const char* status = serving ? "SERVING" : "NOT_SERVING";
  json ? PrintJson({{"status", status}}) : PrintLine(status);
  if (serving) return absl::OkStatus();
  return Error(Reason::kUnreachable, "the daemon has lost a device, or is shutting down");
}

}  // namespace gpumemd::cli
