#include "server/transport/handlers/handlers.h"

#include <charconv>

#include "common/device_name.h"
#include "common/status.h"
#include "common/wire/messages.h"
#include "server/operations/buffers.h"
#include "server/operations/copies.h"
#include "server/operations/exports.h"
#include "server/operations/streams.h"

namespace gpumemd::server {
namespace {

template <typename Request>
std::optional<std::uint64_t> SizeOf(const Request& request) {
  if constexpr (requires { request.has_size_bytes(); }) {
    if (!request.has_size_bytes()) return std::nullopt;
  }
  return request.size_bytes();
}

WholeWrite WriteOf(const v1::Write& write) {
  return {write.id(), write.offset_bytes(), write.size_bytes()};
}

std::optional<WholeWrite> PartOf(const auto& request) {
  return request.has_part_of() ? std::optional(WriteOf(request.part_of())) : std::nullopt;
}

template <typename Response>
absl::Status Reply(const absl::StatusOr<BufferInfo>& buffer, Response& response) {
  if (buffer.ok()) *response.mutable_buffer() = wire::ToProto(*buffer);
  return buffer.status();
}

// The handle, stream, event or plan that an operation made; null if none.
const std::string* ProductOf(const v1::Result& result) {
  if (result.has_allocate()) return &result.allocate().buffer().handle();
  if (result.has_retain()) return &result.retain().buffer().handle();
  if (result.has_create_stream()) return &result.create_stream().stream();
  if (result.has_record_event()) return &result.record_event().event();
  if (result.has_create_copy_plan()) return &result.create_copy_plan().plan();
  return nullptr;
}

}  // namespace

absl::StatusOr<std::string_view> Handlers::Resolve(const std::string& id) const {
  if (batch_ == nullptr || !id.starts_with('$')) return id;
  const char* end = id.data() + id.size();
  int index = -1;
  const bool earlier = std::from_chars(id.data() + 1, end, index).ptr == end && index >= 0 &&
                       index < batch_->results_size() - 1;  // The last is being made.
  if (const std::string* product = earlier ? ProductOf(batch_->results(index)) : nullptr) {
    return *product;
  }
  return Error(
      Reason::kInvalidArgument,
      "{} does not refer to an earlier operation that made a handle, stream, event or plan",
      Quote(id));
}

template <typename Request>
absl::StatusOr<Extent> Handlers::ExtentOf(const Request& request) const {
  ASSIGN_OR_RETURN(const std::string_view handle, Resolve(request.handle()));
  return Extent{handle, request.offset_bytes(), SizeOf(request)};
}

absl::StatusOr<std::vector<ShardHandle>> Handlers::ShardsOf(
    const google::protobuf::RepeatedPtrField<v1::Shard>& shards) const {
  std::vector<ShardHandle> handles;
  for (const v1::Shard& shard : shards) {
    ASSIGN_OR_RETURN(const auto handle, Resolve(shard.handle()));
    handles.push_back({handle, shard.offset_bytes()});
  }
  return handles;
}

absl::Status Handlers::Handle(const v1::AllocateRequest& request, v1::AllocateResponse& response) {
  const StorageOptions options{request.pinned(), request.staging(), request.dedicated(),
                               request.for_bundle()};
  return Reply(Allocate(caller_, request.size_bytes(), request.device(), options), response);
}

absl::Status Handlers::Handle(const v1::RetainRequest& request, v1::RetainResponse& response) {
  ASSIGN_OR_RETURN(const Extent extent, ExtentOf(request));
  return Reply(Retain(caller_, extent, request.read_only()), response);
}

absl::Status Handlers::Handle(const v1::ReleaseRequest& request, v1::ReleaseResponse&) {
  ASSIGN_OR_RETURN(const auto handle, Resolve(request.handle()));
  return caller_.Remove<View>(handle);
}

absl::Status Handlers::Handle(const v1::DescribeRequest& request, v1::DescribeResponse& response) {
  ASSIGN_OR_RETURN(const auto handle, Resolve(request.handle()));
  return Reply(Describe(caller_, handle), response);
}

absl::Status Handlers::Handle(const v1::MemsetRequest& request, v1::MemsetResponse&) {
  ASSIGN_OR_RETURN(const Extent extent, ExtentOf(request));
  ASSIGN_OR_RETURN(const auto stream, Resolve(request.stream()));
  const std::uint32_t width = request.value_bytes() == 0 ? 1 : request.value_bytes();
  return Memset(caller_, extent, request.value(), width, {stream, request.wait()});
}

absl::Status Handlers::Handle(const v1::CopyRequest& request, v1::CopyResponse&) {
  ASSIGN_OR_RETURN(const auto to, Resolve(request.destination()));
  ASSIGN_OR_RETURN(const auto from, Resolve(request.source()));
  ASSIGN_OR_RETURN(const auto stream, Resolve(request.stream()));
  return Copy(caller_, to, request.destination_offset_bytes(),
              {from, request.source_offset_bytes(), SizeOf(request)}, {stream, request.wait()},
              PartOf(request));
}

absl::Status Handlers::Handle(const v1::BeginWriteRequest& request, v1::BeginWriteResponse&) {
  ASSIGN_OR_RETURN(const auto handle, Resolve(request.handle()));
  return BeginWrite(caller_, handle, WriteOf(request.write()));
}

absl::Status Handlers::Handle(const v1::EndWriteRequest& request, v1::EndWriteResponse&) {
  caller_.lease().writes().End(request.write());
  return absl::OkStatus();
}

absl::Status Handlers::Handle(const v1::AbandonRequest& request, v1::AbandonResponse&) {
  return caller_.Abandon(request.call());
}

absl::Status Handlers::Handle(const v1::SynchronizeRequest& request, v1::SynchronizeResponse&) {
  ASSIGN_OR_RETURN(const auto stream, Resolve(request.stream()));
  return Synchronize(caller_, stream);
}

absl::Status Handlers::Handle(const v1::ExportRequest& request, v1::ExportResponse& response) {
  ExportParams params{{request.handles().begin(), request.handles().end()}, request.writable()};
  for (const v1::WantedPlace& place : request.wanted_places()) {
    params.wanted_places.push_back({place.offset_bytes(), place.size_bytes(), place.block(),
                                    place.block_size_bytes(), place.block_offset_bytes()});
  }
  ASSIGN_OR_RETURN(const IssuedTicket issued, IssueTicket(caller_, params));
  response.set_ticket(issued.id);
  if (caller_.engine().keeper_sync() != nullptr)
    response.set_lock_offset(issued.ticket->lock_offset());
  for (const Storage* storage : issued.ticket->blocks()) {
    v1::ExportedBlock& block = *response.add_blocks();
    block.set_device(storage->device().info().id);
    block.set_device_uuid(WithGpuPrefix(storage->device().info().uuid));
    block.set_size_bytes(storage->allocation()->block().size());
  }
  for (const Export::Range& range : issued.ticket->ranges()) {
    v1::ExportedRange& entry = *response.add_ranges();
    entry.set_block(range.block);
    entry.set_offset_bytes(range.offset);
    entry.set_size_bytes(range.size);
  }
  return absl::OkStatus();
}

absl::Status Handlers::Handle(const v1::CreateStreamRequest& request,
                              v1::CreateStreamResponse& response) {
  ASSIGN_OR_RETURN(CreatedStream stream, CreateStream(caller_, request.device()));
  response.set_stream(std::move(stream.id));
  response.set_device(std::move(stream.device));
  return absl::OkStatus();
}

absl::Status Handlers::Handle(const v1::DestroyStreamRequest& request, v1::DestroyStreamResponse&) {
  ASSIGN_OR_RETURN(const auto stream, Resolve(request.stream()));
  return caller_.Remove<UserStream>(stream);
}

absl::Status Handlers::Handle(const v1::RecordEventRequest& request,
                              v1::RecordEventResponse& response) {
  ASSIGN_OR_RETURN(const auto stream, Resolve(request.stream()));
  ASSIGN_OR_RETURN(*response.mutable_event(), RecordEvent(caller_, stream));
  return absl::OkStatus();
}

absl::Status Handlers::Handle(const v1::WaitEventRequest& request, v1::WaitEventResponse&) {
  ASSIGN_OR_RETURN(const auto event, Resolve(request.event()));
  ASSIGN_OR_RETURN(const auto stream, Resolve(request.stream()));
  return WaitEvent(caller_, event, stream);
}

absl::Status Handlers::Handle(const v1::QueryEventRequest& request,
                              v1::QueryEventResponse& response) {
  ASSIGN_OR_RETURN(const auto event, Resolve(request.event()));
  ASSIGN_OR_RETURN(const bool complete, QueryEvent(caller_, event, request.wait()));
  response.set_complete(complete);
  return absl::OkStatus();
}

absl::Status Handlers::Handle(const v1::DropEventRequest& request, v1::DropEventResponse&) {
  ASSIGN_OR_RETURN(const auto event, Resolve(request.event()));
  return caller_.Remove<Fence>(event);
}

absl::Status Handlers::Handle(const v1::CreateCopyPlanRequest& request,
                              v1::CreateCopyPlanResponse& response) {
  ASSIGN_OR_RETURN(CreatedPlan plan, CreateCopyPlan(caller_, wire::FromProto(request)));
  response = wire::ToProto(plan.info);
  response.set_plan(std::move(plan.id));
  return absl::OkStatus();
}

absl::Status Handlers::Handle(const v1::RunCopyPlanRequest& request, v1::RunCopyPlanResponse&) {
  PlanRun run{.wait = request.wait()};
  ASSIGN_OR_RETURN(run.plan, Resolve(request.plan()));
  ASSIGN_OR_RETURN(run.destination, ShardsOf(request.destination()));
  ASSIGN_OR_RETURN(run.source, ShardsOf(request.source()));
  for (const std::string& stream : request.streams()) {
    ASSIGN_OR_RETURN(run.streams.emplace_back(), Resolve(stream));
  }
  return RunCopyPlan(caller_, run);
}

absl::Status Handlers::Handle(const v1::DestroyCopyPlanRequest& request,
                              v1::DestroyCopyPlanResponse&) {
  ASSIGN_OR_RETURN(const auto plan, Resolve(request.plan()));
  return caller_.Remove<Plan>(plan);
}

absl::Status Handlers::Handle(const v1::DropClaimRequest& request, v1::DropClaimResponse&) {
  return caller_.Remove<Claim>(request.claim());
}

absl::StatusOr<Upload> Handlers::BeginUpload(const v1::UploadHeader& header) {
  ASSIGN_OR_RETURN(const Extent extent, ExtentOf(header));
  ASSIGN_OR_RETURN(const auto stream, Resolve(header.stream()));
  return server::BeginUpload(caller_, extent, stream, PartOf(header));
}

absl::StatusOr<Download> Handlers::BeginDownload(const v1::DownloadRequest& request) {
  ASSIGN_OR_RETURN(const Extent extent, ExtentOf(request));
  ASSIGN_OR_RETURN(const auto stream, Resolve(request.stream()));
  return server::BeginDownload(caller_, extent, stream);
}

absl::Status Handlers::Handle(const v1::UploadRequest& request, v1::UploadResponse&) {
  ASSIGN_OR_RETURN(Upload upload, BeginUpload(request.header()));
  const Bytes data = std::as_bytes(std::span(request.data()));
  RETURN_IF_ERROR(upload.Write({&data, 1}, caller_.interrupt()));
  return upload.Finish();
}

absl::Status Handlers::Handle(const v1::DownloadRequest& request, v1::DownloadResponse& response) {
  ASSIGN_OR_RETURN(Download download, BeginDownload(request));
  downloaded_bytes_ += download.size();
  if (downloaded_bytes_ > kLimits.batch_download_bytes) {
    return Error(Reason::kLimitExceeded, "the batch downloads {} bytes, and at most {} are allowed",
                 downloaded_bytes_, kLimits.batch_download_bytes);
  }
  while (!download.done()) {
    ASSIGN_OR_RETURN(const Download::Piece piece, download.Next(caller_.interrupt()));
    response.mutable_data()->append(reinterpret_cast<const char*>(piece.bytes.data()),
                                    piece.bytes.size());
  }
  return absl::OkStatus();
}

absl::Status Handlers::Handle(const v1::Operation& operation, v1::Result& result) {
  switch (operation.kind_case()) {
#define GPUMEMD_CASE(Name, field) \
  case v1::Operation::k##Name:    \
    return Handle(operation.field(), *result.mutable_##field());
    GPUMEMD_UNARY_OPERATIONS(GPUMEMD_CASE)
    GPUMEMD_CASE(Upload, upload)
    GPUMEMD_CASE(Download, download)
#undef GPUMEMD_CASE
    default:
      break;
  }
  return Error(Reason::kInvalidArgument, "the operation is empty, or unknown to this daemon");
}

absl::Status Handlers::Handle(const v1::BatchRequest& request, v1::BatchResponse& response) {
  if (std::cmp_greater(request.operations_size(), kLimits.batch_operations)) {
    return Error(Reason::kLimitExceeded, "the batch has {} operations, and at most {} are allowed",
                 request.operations_size(), kLimits.batch_operations);
  }
  batch_ = &response;
  for (const v1::Operation& operation : request.operations()) {
    constexpr int kInterruptInterval = 64;
    v1::Result& result = *response.add_results();
    absl::Status status = response.results_size() % kInterruptInterval == 0 ? caller_.interrupt()()
                                                                            : absl::OkStatus();
    if (status.ok()) status = Handle(operation, result);
    if (!status.ok()) {
      response.mutable_results()->RemoveLast();
      *response.mutable_failure() = wire::ToProto(status);
      break;
    }
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::server
