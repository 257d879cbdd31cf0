#include "client/cli/json.h"

#include <iostream>

#include "common/fields.h"

#define JSON_FIELD(field) json[#field] = plain.field;

namespace gpumemd::cli {
namespace {

std::int64_t UnixMilliseconds(std::chrono::system_clock::time_point time) {
  return std::chrono::floor<std::chrono::milliseconds>(time).time_since_epoch().count();
}

Json MemoryToJson(const MemoryUsage& plain) {
  Json json;
  GPUMEMD_MEMORY_FIELDS(JSON_FIELD)
  return json;
}

Json DevicesToJson(const std::map<std::string, DeviceUsage>& devices) {
  Json all = Json::object();
  for (const auto& [device, plain] : devices) {
    Json& json = all[device] = MemoryToJson(plain);
    GPUMEMD_DEVICE_USAGE_FIELDS(JSON_FIELD)
  }
  return all;
}

Json TenantToJson(const TenantUsage& plain) {
  Json json = MemoryToJson(plain);
  GPUMEMD_TENANT_USAGE_FIELDS(JSON_FIELD)
  json["devices"] = DevicesToJson(plain.devices);
  json["transferred_bytes"] = plain.transferred_bytes;
  return json;
}

Json StrandedToJson(const StrandedBundle& plain) {
  Json json;
  GPUMEMD_STRANDED_FIELDS(JSON_FIELD)
  return json;
}

Json LimitsToJson(const Limits& plain) {
  Json json;
  GPUMEMD_LIMITS_FIELDS(JSON_FIELD)
  return json;
}

}  // namespace

std::string FormatJson(const Json& value, int indent) {
  return value.dump(indent, ' ', true, Json::error_handler_t::replace);
}

void PrintJson(const Json& value) { std::cout << FormatJson(value, 2) << '\n'; }

Json ToJson(const BundleInfo& plain) {
  Json json;
  GPUMEMD_BUNDLE_FIELDS(JSON_FIELD)
  json["resident_bytes"] = plain.resident_bytes;
  json["device_bytes"] = plain.device_bytes;
  json["tier"] = TierName(plain.tier);
  json["published_unix_ms"] = UnixMilliseconds(plain.published);
  json["last_used_unix_ms"] = UnixMilliseconds(plain.last_used);
  return json;
}

Json ToJson(const DaemonInfo& plain) {
  Json json;
  GPUMEMD_DAEMON_FIELDS(JSON_FIELD)
  json["role"] = RoleName(plain.role);
  json["model_roots"] = plain.model_roots;
  json["limits"] = LimitsToJson(plain.limits);
  return json;
}

Json ToJson(const DeviceInfo& plain) {
  Json json;
  GPUMEMD_DEVICE_FIELDS(JSON_FIELD)
  return json;
}

Json ToJson(const LeaseInfo& plain) {
  Json json;
  GPUMEMD_LEASE_FIELDS(JSON_FIELD)
  json["held_bytes"] = plain.held_bytes;
  json["mapped_bytes"] = plain.mapped_bytes;
  json["opened_unix_ms"] = UnixMilliseconds(plain.opened);
  return json;
}

Json ToJson(const Usage& plain) {
  Json json = MemoryToJson(plain);
  GPUMEMD_USAGE_FIELDS(JSON_FIELD)
  json["devices"] = DevicesToJson(plain.devices);
  json["keeper"] = KeeperStateName(plain.keeper);
  json["stranded_bundles"] = Json::array();
  for (const auto& bundle : plain.stranded_bundles) {
    json["stranded_bundles"].push_back(StrandedToJson(bundle));
  }
  Json& tenants = json["tenants"] = Json::object();
  for (const auto& [tenant, usage] : plain.tenants) tenants[tenant] = TenantToJson(usage);
  return json;
}

}  // namespace gpumemd::cli
