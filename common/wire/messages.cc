#include "common/wire/messages.h"

#include <algorithm>

#include "common/fields.h"
#include "common/status.h"

#define WRITE_FIELD(field) message.set_##field(plain.field);
#define READ_FIELD(field) plain.field = message.field();
#define DEFINE_COPIES(Plain, Message, FIELDS)                                  \
  void Write(const Plain& plain, v1::Message& message) { FIELDS(WRITE_FIELD) } \
  void Read(const v1::Message& message, gpumemd::Plain& plain) { FIELDS(READ_FIELD) }

namespace gpumemd::wire {
namespace {

DEFINE_COPIES(Limits, Limits, GPUMEMD_LIMITS_FIELDS)
DEFINE_COPIES(DaemonInfo, GetInfoResponse, GPUMEMD_DAEMON_FIELDS)
DEFINE_COPIES(DeviceInfo, Device, GPUMEMD_DEVICE_FIELDS)
DEFINE_COPIES(MemoryUsage, MemoryUsage, GPUMEMD_MEMORY_FIELDS)
DEFINE_COPIES(DeviceUsage, DeviceUsage, GPUMEMD_DEVICE_USAGE_FIELDS)
DEFINE_COPIES(Usage, GetUsageResponse, GPUMEMD_USAGE_FIELDS)
DEFINE_COPIES(TenantUsage, TenantUsage, GPUMEMD_TENANT_USAGE_FIELDS)
DEFINE_COPIES(StrandedBundle, StrandedBundle, GPUMEMD_STRANDED_FIELDS)
DEFINE_COPIES(LeaseInfo, LeaseInfo, GPUMEMD_LEASE_FIELDS)
DEFINE_COPIES(Mode, Mode, GPUMEMD_MODE_FIELDS)
DEFINE_COPIES(BufferInfo, Buffer, GPUMEMD_BUFFER_FIELDS)
DEFINE_COPIES(BundleInfo, BundleInfo, GPUMEMD_BUNDLE_FIELDS)

template <typename Message>
Message Written(const auto& plain) {
  Message message;
  Write(plain, message);
  return message;
}

template <typename Plain>
Plain ReadAs(const auto& message) {
  Plain plain;
  Read(message, plain);
  return plain;
}

using DeviceUsages = google::protobuf::RepeatedPtrField<v1::DeviceUsage>;

void WriteDevices(const std::map<std::string, DeviceUsage>& devices, DeviceUsages& entries) {
  for (const auto& [device, usage] : devices) {
    v1::DeviceUsage& entry = *entries.Add();
    entry.set_device(device);
    Write(usage, entry);
    Write(usage, *entry.mutable_memory());
  }
}

std::map<std::string, DeviceUsage> ReadDevices(const DeviceUsages& entries) {
  std::map<std::string, DeviceUsage> devices;
  for (const v1::DeviceUsage& entry : entries) {
    Read(entry, devices[entry.device()]);
    Read(entry.memory(), devices[entry.device()]);
  }
  return devices;
}

void WriteLayout(const CopyLayout& layout, v1::CopyLayout& message) {
  message.set_element_bytes(layout.element_bytes);
  message.set_replicas(layout.replicas);
  message.mutable_devices()->Add(layout.devices.begin(), layout.devices.end());
  for (const Mode& mode : layout.modes) Write(mode, *message.add_modes());
}

CopyLayout ReadLayout(const v1::CopyLayout& message) {
  CopyLayout layout{.element_bytes = message.element_bytes(),
                    .devices = {message.devices().begin(), message.devices().end()},
                    .replicas = std::max(message.replicas(), 1U)};
  for (const v1::Mode& entry : message.modes()) {
    Mode& mode = layout.modes.emplace_back(ReadAs<Mode>(entry));
    mode.shard_count = std::max(mode.shard_count, 1U);
  }
  return layout;
}

void CopyMap(const auto& from, auto& to) { to.insert(from.begin(), from.end()); }

std::int64_t UnixMs(std::chrono::system_clock::time_point time) {
  return std::chrono::floor<std::chrono::milliseconds>(time).time_since_epoch().count();
}

static_assert(static_cast<int>(KeeperState::kAway) == v1::KeeperState_MAX);
static_assert(static_cast<int>(Role::kAdmin) == v1::Role_MAX);
static_assert(static_cast<int>(Dtype::kF4) == v1::Dtype_MAX);

}  // namespace

v1::GetInfoResponse ToProto(const DaemonInfo& info) {
  auto message = Written<v1::GetInfoResponse>(info);
  Write(info.limits, *message.mutable_limits());
  message.set_role(static_cast<v1::Role>(info.role));
  message.mutable_model_roots()->Add(info.model_roots.begin(), info.model_roots.end());
  return message;
}

DaemonInfo FromProto(const v1::GetInfoResponse& message) {
  auto info = ReadAs<DaemonInfo>(message);
  Read(message.limits(), info.limits);
  info.role = static_cast<Role>(message.role());
  info.model_roots.assign(message.model_roots().begin(), message.model_roots().end());
  return info;
}

v1::Device ToProto(const DeviceInfo& info) { return Written<v1::Device>(info); }

DeviceInfo FromProto(const v1::Device& message) { return ReadAs<DeviceInfo>(message); }

v1::GetUsageResponse ToProto(const Usage& usage) {
  auto message = Written<v1::GetUsageResponse>(usage);
  Write(usage, *message.mutable_total());
  message.set_keeper(static_cast<v1::KeeperState>(usage.keeper));
  for (const StrandedBundle& bundle : usage.stranded_bundles) {
    Write(bundle, *message.add_stranded_bundles());
  }
  WriteDevices(usage.devices, *message.mutable_devices());
  for (const auto& [name, tenant] : usage.tenants) {
    v1::TenantUsage& entry = *message.add_tenants();
    entry.set_tenant(name);
    Write(tenant, entry);
    Write(tenant, *entry.mutable_memory());
    WriteDevices(tenant.devices, *entry.mutable_devices());
    CopyMap(tenant.transferred_bytes, *entry.mutable_transferred_bytes());
  }
  return message;
}

Usage FromProto(const v1::GetUsageResponse& message) {
  auto usage = ReadAs<Usage>(message);
  Read(message.total(), usage);
  usage.keeper = static_cast<KeeperState>(message.keeper());
  for (const auto& entry : message.stranded_bundles()) {
    Read(entry, usage.stranded_bundles.emplace_back());
  }
  usage.devices = ReadDevices(message.devices());
  for (const v1::TenantUsage& entry : message.tenants()) {
    TenantUsage& tenant = usage.tenants[entry.tenant()];
    Read(entry, tenant);
    Read(entry.memory(), tenant);
    tenant.devices = ReadDevices(entry.devices());
    CopyMap(entry.transferred_bytes(), tenant.transferred_bytes);
  }
  return usage;
}

v1::LeaseInfo ToProto(const LeaseInfo& info) {
  auto message = Written<v1::LeaseInfo>(info);
  message.set_opened_unix_ms(UnixMs(info.opened));
  CopyMap(info.held_bytes, *message.mutable_held_bytes());
  CopyMap(info.mapped_bytes, *message.mutable_mapped_bytes());
  return message;
}

LeaseInfo FromProto(const v1::LeaseInfo& message) {
  auto info = ReadAs<LeaseInfo>(message);
  info.opened += std::chrono::milliseconds(message.opened_unix_ms());
  CopyMap(message.held_bytes(), info.held_bytes);
  CopyMap(message.mapped_bytes(), info.mapped_bytes);
  return info;
}

v1::DescribeBundleResponse ToProto(const BundleDescription& description) {
  v1::DescribeBundleResponse message;
  *message.mutable_bundle() = ToProto(description.bundle);
  for (const LeaseInfo& holder : description.holders) *message.add_holders() = ToProto(holder);
  CopyMap(description.metadata, *message.mutable_metadata());
  return message;
}

BundleDescription FromProto(const v1::DescribeBundleResponse& message) {
  BundleDescription description{FromProto(message.bundle())};
  description.holders.reserve(message.holders_size());
  for (const v1::LeaseInfo& holder : message.holders()) {
    description.holders.push_back(FromProto(holder));
  }
  CopyMap(message.metadata(), description.metadata);
  return description;
}

v1::Buffer ToProto(const BufferInfo& info) { return Written<v1::Buffer>(info); }

BufferInfo FromProto(const v1::Buffer& message) { return ReadAs<BufferInfo>(message); }

v1::BundleInfo ToProto(const BundleInfo& info) {
  auto message = Written<v1::BundleInfo>(info);
  CopyMap(info.resident_bytes, *message.mutable_resident_bytes());
  CopyMap(info.device_bytes, *message.mutable_device_bytes());
  message.set_published_unix_ms(UnixMs(info.published));
  message.set_last_used_unix_ms(UnixMs(info.last_used));
  message.set_tier(static_cast<v1::Tier>(info.tier));
  return message;
}

BundleInfo FromProto(const v1::BundleInfo& message) {
  auto info = ReadAs<BundleInfo>(message);
  CopyMap(message.resident_bytes(), info.resident_bytes);
  info.published += std::chrono::milliseconds(message.published_unix_ms());
  CopyMap(message.device_bytes(), info.device_bytes);
  info.last_used += std::chrono::milliseconds(message.last_used_unix_ms());
  if (message.tier() != v1::TIER_UNSPECIFIED) info.tier = static_cast<Tier>(message.tier());
  return info;
}

v1::TensorLayout ToProto(const TensorLayout& layout) {
  v1::TensorLayout message;
  message.set_dtype(static_cast<v1::Dtype>(layout.dtype()));
  message.mutable_shape()->Add(layout.shape().begin(), layout.shape().end());
  message.mutable_strides()->Add(layout.strides().begin(), layout.strides().end());
  message.set_offset_bytes(layout.offset_bytes());
  return message;
}

absl::StatusOr<TensorLayout> FromProto(const v1::File& file) {
  return TensorLayout::Make(Dtype::kU8, {static_cast<std::int64_t>(file.size_bytes())}, {},
                            file.offset_bytes());
}

v1::File ToProto(const std::string& path, const std::string& handle, const TensorLayout& bytes) {
  v1::File file;
  file.set_path(path);
  file.set_handle(handle);
  file.set_offset_bytes(bytes.offset_bytes());
  file.set_size_bytes(bytes.size_bytes());
  return file;
}

absl::StatusOr<TensorLayout> FromProto(const v1::TensorLayout& message) {
  const int dtype = v1::Dtype_IsValid(message.dtype()) ? message.dtype() : v1::DTYPE_UNSPECIFIED;
  return TensorLayout::Make(
      static_cast<Dtype>(dtype), {message.shape().begin(), message.shape().end()},
      {message.strides().begin(), message.strides().end()}, message.offset_bytes());
}

v1::CreateCopyPlanRequest ToProto(const CopySpec& spec) {
  v1::CreateCopyPlanRequest message;
  WriteLayout(spec.destination, *message.mutable_destination());
  WriteLayout(spec.source, *message.mutable_source());
  message.mutable_destination_labels()->Add(spec.destination_labels.begin(),
                                            spec.destination_labels.end());
  message.mutable_source_labels()->Add(spec.source_labels.begin(), spec.source_labels.end());
  return message;
}

CopySpec FromProto(const v1::CreateCopyPlanRequest& message) {
  return {ReadLayout(message.destination()),
          {message.destination_labels().begin(), message.destination_labels().end()},
          ReadLayout(message.source()),
          {message.source_labels().begin(), message.source_labels().end()}};
}

v1::CreateCopyPlanResponse ToProto(const CopyPlanInfo& info) {
  v1::CreateCopyPlanResponse message;
  message.mutable_devices()->Add(info.devices.begin(), info.devices.end());
  CopyMap(info.workspace_bytes, *message.mutable_workspace_bytes());
  message.set_host_workspace_bytes(info.host_workspace_bytes);
  return message;
}

CopyPlanInfo FromProto(const v1::CreateCopyPlanResponse& message) {
  CopyPlanInfo info{.devices = {message.devices().begin(), message.devices().end()},
                    .host_workspace_bytes = message.host_workspace_bytes()};
  CopyMap(message.workspace_bytes(), info.workspace_bytes);
  return info;
}

v1::Failure ToProto(const absl::Status& status) {
  v1::Failure message;
  message.set_code(static_cast<int>(status.code()));
  message.set_reason(std::string(ReasonName(ReasonOf(status))));
  message.set_message(MessageOf(status));
  return message;
}

absl::Status FromProto(const v1::Failure& message) {
  const Reason reason = ParseReason(message.reason());
  if (reason != Reason::kUnknown) return MakeError(reason, message.message());
  return {static_cast<absl::StatusCode>(message.code()), message.message()};
}

}  // namespace gpumemd::wire
