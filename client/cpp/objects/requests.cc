#include "client/cpp/objects/requests.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "common/status.h"
#include "common/wire/messages.h"
#include "gpumemd/v1/batch.pb.h"

namespace gpumemd::internal {
namespace {

template <typename Message>
Message RangeMessage(std::string handle, std::uint64_t offset, std::optional<std::uint64_t> size) {
  Message message;
  message.set_handle(std::move(handle));
  message.set_offset_bytes(offset);
  if (size) message.set_size_bytes(*size);
  return message;
}

template <typename Message>
Message OnStream(Message message, const Stream* stream) {
  if (stream != nullptr) message.set_stream(stream->id());
  return message;
}

absl::Status CompleteSide(const CopyLayout& layout, std::vector<std::int32_t>& labels) {
  for (const std::string& device : layout.devices) RETURN_IF_ERROR(ExpectUtf8("a device", device));
  if (labels.empty()) {
    labels.resize(layout.modes.size());
    std::iota(labels.begin(), labels.end(), 0);
  }
  return absl::OkStatus();
}

}  // namespace

bool CreatesObjects(const google::protobuf::Message& request) {
  const std::array creating = {
      v1::AllocateRequest::descriptor(),    v1::RetainRequest::descriptor(),
      v1::OpenRequest::descriptor(),        v1::CreateStreamRequest::descriptor(),
      v1::RecordEventRequest::descriptor(), v1::CreateCopyPlanRequest::descriptor(),
      v1::ClaimRequest::descriptor(),       v1::ExportRequest::descriptor()};
  const auto creates = [&creating](const google::protobuf::Descriptor* type) {
    return std::ranges::count(creating, type) > 0;
  };
  const auto* batch = dynamic_cast<const v1::BatchRequest*>(&request);
  if (batch == nullptr) return creates(request.GetDescriptor());
  return std::ranges::any_of(batch->operations(), [&](const v1::Operation& operation) {
    const auto* field = v1::Operation::descriptor()->FindFieldByNumber(operation.kind_case());
    return field != nullptr && creates(field->message_type());
  });
}

v1::AllocateRequest AllocateRequest(std::uint64_t size, const AllocateOptions& options) {
  v1::AllocateRequest request;
  request.set_size_bytes(size);
  request.set_device(options.device);
  request.set_pinned(options.pinned);
  request.set_dedicated(options.dedicated);
  request.set_for_bundle(options.for_bundle);
  return request;
}

v1::RetainRequest RetainRequest(std::string handle, const ViewOptions& options) {
  auto request = RangeMessage<v1::RetainRequest>(std::move(handle), options.offset, options.size);
  request.set_read_only(options.read_only);
  return request;
}

v1::ReleaseRequest ReleaseRequest(std::string handle) {
  v1::ReleaseRequest request;
  request.set_handle(std::move(handle));
  return request;
}

v1::UploadRequest UploadRequest(std::string handle, std::uint64_t offset, std::uint64_t size,
                                const Stream* stream) {
  v1::UploadRequest request;
  *request.mutable_header() =
      OnStream(RangeMessage<v1::UploadHeader>(std::move(handle), offset, size), stream);
  return request;
}

v1::DownloadRequest DownloadRequest(std::string handle, std::uint64_t offset, std::uint64_t size,
                                    const Stream* stream) {
  return OnStream(RangeMessage<v1::DownloadRequest>(std::move(handle), offset, size), stream);
}

v1::MemsetRequest MemsetRequest(std::string handle, std::uint32_t value,
                                const MemsetOptions& options) {
  auto request = RangeMessage<v1::MemsetRequest>(std::move(handle), options.offset, options.size);
  request.set_value(value);
  request.set_value_bytes(options.value_bytes);
  request.set_wait(options.wait);
  return OnStream(std::move(request), options.stream);
}

v1::CopyRequest CopyRequest(std::string destination, std::string source,
                            const CopyOptions& options) {
  v1::CopyRequest request;
  request.set_destination(std::move(destination));
  request.set_destination_offset_bytes(options.offset);
  request.set_source(std::move(source));
  request.set_source_offset_bytes(options.source_offset);
  if (options.size) request.set_size_bytes(*options.size);
  request.set_wait(options.wait);
  return OnStream(std::move(request), options.stream);
}

absl::StatusOr<v1::CreateCopyPlanRequest> CreateCopyPlanRequest(CopySpec spec) {
  RETURN_IF_ERROR(CompleteSide(spec.destination, spec.destination_labels));
  RETURN_IF_ERROR(CompleteSide(spec.source, spec.source_labels));
  return wire::ToProto(spec);
}

v1::RunCopyPlanRequest RunCopyPlanRequest(std::string plan, const RunOptions& options) {
  v1::RunCopyPlanRequest request;
  request.set_plan(std::move(plan));
  for (const Stream& stream : options.streams) request.add_streams(stream.id());
  request.set_wait(options.wait);
  return request;
}

v1::Shard ShardMessage(std::string handle, std::uint64_t offset) {
  v1::Shard shard;
  shard.set_handle(std::move(handle));
  shard.set_offset_bytes(offset);
  return shard;
}

v1::SynchronizeRequest SynchronizeRequest(const Stream* stream) {
  return OnStream(v1::SynchronizeRequest(), stream);
}

v1::RecordEventRequest RecordEventRequest(const Stream* stream) {
  return OnStream(v1::RecordEventRequest(), stream);
}

v1::WaitEventRequest WaitEventRequest(std::string event, const Stream* stream) {
  v1::WaitEventRequest request;
  request.set_event(std::move(event));
  return OnStream(std::move(request), stream);
}

}  // namespace gpumemd::internal
