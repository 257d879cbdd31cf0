#include "common/wire/messages.h"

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

static_assert(static_cast<int>(Dtype::kF4) == v1::Dtype_MAX);

}  // namespace

v1::GetInfoResponse ToProto(const DaemonInfo& info) {
  auto message = Written<v1::GetInfoResponse>(info);
  Write(info.limits, *message.mutable_limits());
  return message;
}

DaemonInfo FromProto(const v1::GetInfoResponse& message) {
  auto info = ReadAs<DaemonInfo>(message);
  Read(message.limits(), info.limits);
  return info;
}

v1::Device ToProto(const DeviceInfo& info) { return Written<v1::Device>(info); }

DeviceInfo FromProto(const v1::Device& message) { return ReadAs<DeviceInfo>(message); }

v1::GetUsageResponse ToProto(const Usage& usage) {
  auto message = Written<v1::GetUsageResponse>(usage);
  Write(usage, *message.mutable_total());
  for (const auto& [device, device_usage] : usage.devices) {
    v1::DeviceUsage& entry = *message.add_devices();
    entry.set_device(device);
    Write(device_usage, entry);
    Write(device_usage, *entry.mutable_memory());
  }
  for (const auto& [tenant, memory] : usage.tenants) {
    v1::TenantUsage& entry = *message.add_tenants();
    entry.set_tenant(tenant);
    Write(memory, *entry.mutable_memory());
  }
  return message;
}

Usage FromProto(const v1::GetUsageResponse& message) {
  auto usage = ReadAs<Usage>(message);
  Read(message.total(), usage);
  for (const v1::DeviceUsage& entry : message.devices()) {
    Read(entry, usage.devices[entry.device()]);
    Read(entry.memory(), usage.devices[entry.device()]);
  }
  for (const v1::TenantUsage& entry : message.tenants()) {
    Read(entry.memory(), usage.tenants[entry.tenant()]);
  }
  return usage;
}

v1::Buffer ToProto(const BufferInfo& info) { return Written<v1::Buffer>(info); }

BufferInfo FromProto(const v1::Buffer& message) { return ReadAs<BufferInfo>(message); }

v1::BundleInfo ToProto(const BundleInfo& info) {
  auto message = Written<v1::BundleInfo>(info);
  message.mutable_resident_bytes()->insert(info.resident_bytes.begin(), info.resident_bytes.end());
  message.set_published_unix_ms(
      std::chrono::floor<std::chrono::milliseconds>(info.published).time_since_epoch().count());
  return message;
}

BundleInfo FromProto(const v1::BundleInfo& message) {
  auto info = ReadAs<BundleInfo>(message);
  info.resident_bytes.insert(message.resident_bytes().begin(), message.resident_bytes().end());
  info.published += std::chrono::milliseconds(message.published_unix_ms());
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

absl::StatusOr<TensorLayout> FromProto(const v1::TensorLayout& message) {
  const int dtype = v1::Dtype_IsValid(message.dtype()) ? message.dtype() : v1::DTYPE_UNSPECIFIED;
  return TensorLayout::Make(
      static_cast<Dtype>(dtype), {message.shape().begin(), message.shape().end()},
      {message.strides().begin(), message.strides().end()}, message.offset_bytes());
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
