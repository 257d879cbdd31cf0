#include "server/transport/grpc/bundle_calls.h"

#include <grpcpp/impl/codegen/proto_utils.h>

#include <algorithm>

#include "common/wire/messages.h"
#include "server/operations/bundles.h"
#include "server/operations/listing.h"
#include "server/operations/load.h"
#include "server/operations/move.h"
#include "server/operations/publish.h"
#include "server/transport/grpc/request_fields.h"

namespace gpumemd::server {
namespace {

// A response is sent once it has grown to this, far below what clients accept by default.
constexpr std::size_t kResponseBytes = 256 * kKiB;
// What a tensor or a metadata entry takes of the heap beside its contents, until it is published.
constexpr std::size_t kPendingEntryBytes = 192;

absl::StatusOr<Publication> ReadPublication(Call& call,
                                            grpc::ServerReader<v1::PublishRequest>& reader) {
  v1::PublishRequest message;
  const auto read = [&] { return call.Exchange([&] { return reader.Read(&message); }); };
  if (!read()) return Error(Reason::kIncompleteUpload, "the manifest ended before its header");
  const v1::PublishHeader header = message.header();
  if (!v1::Durability_IsValid(header.durability())) {
    return Error(Reason::kInvalidArgument, "the durability {} is unknown",
                 static_cast<int>(header.durability()));
  }
  Publication publication{.name = header.name(),
                          .metadata = {header.metadata().begin(), header.metadata().end()},
                          .expected_version = ExpectedVersion(header),
                          .copy = header.copy(),
                          .dedicated = header.dedicated(),
                          .durability = static_cast<Durability>(header.durability()),
                          .charge = Charge(call.caller().lease().budget())};

  const std::uint64_t declared = header.tensor_count() + header.file_count();
  std::uint64_t files = 0;
  std::uint64_t bytes = 0;
  bool first = true;
  do {
    if (message.has_header() != std::exchange(first, false)) {
      return Error(Reason::kInvalidArgument,
                   "a manifest's first message, and no other, has a header");
    }
    const std::uint64_t message_bytes = message.ByteSizeLong();
    bytes += message_bytes;
    RETURN_IF_ERROR(ValidateManifestSize(declared, bytes, call.caller().engine().limits()));
    const std::size_t entries =
        message.tensors_size() + message.files_size() + message.header().metadata_size();
    RETURN_IF_ERROR(publication.charge.Add(message_bytes + (kPendingEntryBytes * entries)));
    for (const v1::Tensor& tensor : message.tensors()) {
      auto layout = wire::FromProto(tensor.layout());
      if (!layout.ok()) return Annotate(layout.status(), "tensor " + Quote(tensor.name()));
      RETURN_IF_ERROR(publication.charge.Add(2 * sizeof(std::int64_t) * layout->shape().size()));
      publication.tensors.push_back({tensor.name(), tensor.handle(), *std::move(layout)});
    }
    for (const v1::File& file : message.files()) {
      auto layout = wire::FromProto(file);
      if (!layout.ok()) return Annotate(layout.status(), "file " + Quote(file.path()));
      publication.tensors.push_back({file.path(), file.handle(), *std::move(layout), true});
      ++files;
    }
  } while (publication.tensors.size() <= declared && read());

  if (files != header.file_count()) {
    return Error(Reason::kIncompleteUpload, "the manifest declared {} files but has {}",
                 header.file_count(), files);
  }
  if (publication.tensors.size() == declared) return publication;
  return Error(Reason::kIncompleteUpload, "the manifest declared {} tensors but has {}",
               header.tensor_count(), publication.tensors.size() - files);
}

}  // namespace

absl::Status ServePublish(Call& call, grpc::ServerReader<v1::PublishRequest>& reader,
                          v1::PublishResponse& response) {
  const auto publish = [&]() -> absl::StatusOr<BundleInfo> {
    ASSIGN_OR_RETURN(Publication publication, ReadPublication(call, reader));
    return Publish(call.caller(), std::move(publication));
  };
  ASSIGN_OR_RETURN(const BundleInfo info, call.Once<BundleInfo>(publish));
  *response.mutable_bundle() = wire::ToProto(info);
  return absl::OkStatus();
}

absl::Status ServeOpen(Call& call, const v1::OpenRequest& request,
                       grpc::ServerWriter<v1::OpenResponse>& writer) {
  constexpr std::uint64_t kLongestMs = std::uint64_t{365} * 24 * 3600 * 1000;
  WakeParams params = WakeParamsOf(call, request);
  params.resident_only = request.resident_only();
  params.wait = std::chrono::milliseconds(std::min<std::uint64_t>(request.wait_ms(), kLongestMs));
  params.holding.assign(request.holding().begin(), request.holding().end());
  if (request.wait_ms() > 0) call.EndWithConnection();
  ASSIGN_OR_RETURN(const OpenedBundle opened,
                   call.Once<OpenedBundle>([&] { return Open(call.caller(), params); }));
  call.LeaveSequence();
  const Manifest& manifest = *opened.manifest;
  v1::OpenResponse message;
  *message.mutable_bundle() = wire::ToProto(opened.info);
  message.mutable_metadata()->insert(manifest.metadata.begin(), manifest.metadata.end());

  std::size_t bytes = 0;
  const auto send_if_full = [&](const google::protobuf::Message& added) -> absl::Status {
    bytes += added.ByteSizeLong();
    if (bytes < kResponseBytes) return absl::OkStatus();
    if (!call.Exchange([&] { return writer.Write(message); })) return call.StreamError();
    message.Clear();
    bytes = 0;
    return absl::OkStatus();
  };
  for (const BufferInfo& buffer : opened.buffers) {
    RETURN_IF_ERROR(send_if_full(*message.add_buffers() = wire::ToProto(buffer)));
  }
  for (const Manifest::Tensor& tensor : manifest.tensors) {
    const std::string& handle = opened.buffers[tensor.buffer].handle;
    if (tensor.is_file) {
      RETURN_IF_ERROR(
          send_if_full(*message.add_files() = wire::ToProto(tensor.name, handle, tensor.layout)));
      continue;
    }
    v1::Tensor& entry = *message.add_tensors();
    entry.set_name(tensor.name);
    entry.set_handle(handle);
    *entry.mutable_layout() = wire::ToProto(tensor.layout);
    RETURN_IF_ERROR(send_if_full(entry));
  }
  writer.WriteLast(message, {});
  return absl::OkStatus();
}

absl::Status ServeLoad(Call& call, const v1::LoadRequest& request,
                       grpc::ServerWriter<v1::LoadResponse>& writer) {
  call.EndWithConnection();
  const LoadParams params{
      .name = request.name(),
      .path = request.path(),
      .model_roots = call.authenticated().principal.model_roots,
      .device = request.device(),
      .expected_version = ExpectedVersion(request),
      .metadata = {request.metadata().begin(), request.metadata().end()},
      .force = request.force(),
      .follow = request.follow() ? LoadParams::Follow::kBegin : LoadParams::Follow::kNo};
  v1::LoadResponse message;
  const auto report = [&](const LoadProgress& progress) {
    message.set_done_bytes(progress.done_bytes);
    message.set_total_bytes(progress.total_bytes);
    message.set_waiting(progress.waiting);
    return call.Exchange([&] { return writer.Write(message); }) ? absl::OkStatus()
                                                                : call.StreamError();
  };
  ASSIGN_OR_RETURN(const Loaded loaded,
                   call.Once<Loaded>([&] { return Load(call.caller(), params, report); }));
  call.LeaveSequence();
  message.set_done_bytes(loaded.total_bytes);
  message.set_total_bytes(loaded.total_bytes);
  message.set_waiting(false);
  message.set_reused(loaded.reused);
  *message.mutable_bundle() = wire::ToProto(loaded.bundle);
  writer.WriteLast(message, {});
  return absl::OkStatus();
}

absl::Status ServeGetDigest(Call& call, const v1::GetDigestRequest& request,
                            v1::GetDigestResponse& response) {
  call.EndWithConnection();
  ASSIGN_OR_RETURN(const BundleDigest found, GetDigest(call.caller(), request.name()));
  response.set_digest(found.digest);
  response.set_version(found.version);
  return absl::OkStatus();
}

absl::Status ServeClaim(Call& call, const v1::ClaimRequest& request, v1::ClaimResponse& response) {
  call.EndWithConnection();
  ASSIGN_OR_RETURN(const Claimed claimed,
                   TakeClaim(call.caller(), request.name(), DeadlineOf(request)));
  if (const auto* id = std::get_if<std::string>(&claimed)) response.set_claim(*id);
  if (const auto* bundle = std::get_if<BundleInfo>(&claimed)) {
    *response.mutable_bundle() = wire::ToProto(*bundle);
  }
  return absl::OkStatus();
}

absl::Status ServeWaitForVersion(Call& call, const v1::WaitForVersionRequest& request,
                                 v1::WaitForVersionResponse& response) {
  call.EndWithConnection();
  ASSIGN_OR_RETURN(const auto bundle, WaitForVersion(call.caller(), request.name(),
                                                     request.after_version(), DeadlineOf(request)));
  if (bundle) *response.mutable_bundle() = wire::ToProto(*bundle);
  return absl::OkStatus();
}

absl::Status ServeMove(Call& call, const v1::MoveRequest& request, v1::MoveResponse& response) {
  ASSIGN_OR_RETURN(const BundleInfo bundle, Move(call.caller(), WakeParamsOf(call, request),
                                                 request.device(), ExpectedVersion(request)));
  *response.mutable_bundle() = wire::ToProto(bundle);
  return absl::OkStatus();
}

absl::Status ServeList(const AuthenticatedCall& authenticated, const v1::ListRequest& request,
                       v1::ListResponse& response) {
  const PageRequest wanted{request.page_size(), request.page_token()};
  const auto page =
      ListBundles(authenticated.engine, authenticated.principal.tenant, request.prefix(), wanted);
  for (const BundleInfo& bundle : page.entries) *response.add_bundles() = wire::ToProto(bundle);
  response.set_next_page_token(page.next_token);
  return absl::OkStatus();
}

absl::Status ServeDescribeBundle(const AuthenticatedCall& authenticated,
                                 const v1::DescribeBundleRequest& request,
                                 v1::DescribeBundleResponse& response) {
  const BundleTable::Key key{authenticated.principal.tenant, request.name()};
  ASSIGN_OR_RETURN(const BundleDescription description, DescribeBundle(authenticated.engine, key));
  response = wire::ToProto(description);
  return absl::OkStatus();
}

absl::Status ServeUnpublish(const AuthenticatedCall& authenticated,
                            const v1::UnpublishRequest& request, v1::UnpublishResponse& response) {
  const BundleTable::Key key{authenticated.principal.tenant, request.name()};
  ASSIGN_OR_RETURN(const bool updated,
                   Unpublish(authenticated.engine, key, ExpectedVersion(request)));
  response.set_keeper_updated(updated);
  return absl::OkStatus();
}

}  // namespace gpumemd::server
