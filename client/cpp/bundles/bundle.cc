#include "gpumemd/bundle.h"

#include <grpcpp/impl/codegen/proto_utils.h>

#include "absl/container/flat_hash_map.h"
#include "client/cpp/bundles/manifest.h"
#include "client/cpp/objects/reference.h"
#include "client/cpp/session/transport.h"
#include "common/wire/messages.h"

namespace gpumemd {

using internal::Attempt;

struct Bundle::Contents {
  ~Contents() {
    connection->releases().Group([this] {
      tensors.clear();
      files.clear();
    });
  }

  std::shared_ptr<internal::Connection> connection;
  BundleInfo info;
  Metadata metadata;
  Tensors tensors;
  Tensors files;
};

const std::shared_ptr<internal::Connection>& internal::ConnectionOf(const Bundle& bundle) {
  return PrivateAccess::ContentsOf(bundle).connection;
}

const BundleInfo& Bundle::info() const { return contents_->info; }
const Metadata& Bundle::metadata() const { return contents_->metadata; }
const Tensors& Bundle::tensors() const { return contents_->tensors; }
const Tensors& Bundle::files() const { return contents_->files; }

absl::StatusOr<Tensor> Bundle::Find(std::string_view name) const {
  if (const auto found = tensors().find(name); found != tensors().end()) return found->second;
  return Error(Reason::kInvalidArgument, "the bundle {} has no tensor {}", Quote(info().name),
               Quote(name));
}

absl::StatusOr<BundleInfo> Client::Publish(std::string_view name, const Tensors& tensors,
                                           const PublishOptions& options) const {
  ASSIGN_OR_RETURN(auto manifest, internal::Manifest::Start(name, options));
  for (const auto& [tensor_name, tensor] : tensors) {
    RETURN_IF_ERROR(manifest.Add(tensor_name, tensor.buffer, tensor.layout));
  }
  RETURN_IF_ERROR(WaitForKernels(*connection_));
  if (tensors.empty()) RETURN_IF_ERROR(RecoverFirst(connection_));
  return manifest.Publish(*connection_);
}

absl::StatusOr<Bundle> internal::OpenOnce(const std::shared_ptr<Connection>& connection,
                                          std::string_view name) {
  RETURN_IF_ERROR(ExpectUtf8("the name", name));
  v1::OpenRequest request;
  request.set_name(std::string(name));
  v1::OpenResponse whole;
  const auto receive = [&](Attempt& attempt) {
    whole.Clear();
    const auto reader = attempt.Reader<v1::OpenResponse>("/gpumemd.v1.DaemonService/Open", request);
    for (v1::OpenResponse part; reader->Read(&part);) whole.MergeFrom(part);
    return reader->Finish();
  };
  request.set_resident_only(true);
  absl::Status status = connection->calls().Streaming(request, receive);
  if (ReasonOf(status) == Reason::kBusy) {
    request.set_resident_only(false);
    status = connection->calls().Streaming(request, receive, {.extra_timeout = std::nullopt});
  }
  RETURN_IF_ERROR(status);

  const auto contents = PrivateAccess::NewContents<Bundle>();
  contents->connection = connection;
  contents->info = wire::FromProto(whole.bundle());
  contents->metadata.insert(whole.metadata().begin(), whole.metadata().end());
  absl::flat_hash_map<std::string, Buffer> buffers;
  for (const v1::Buffer& buffer : whole.buffers()) {
    buffers.emplace(buffer.handle(), AdoptBuffer(connection, buffer));
  }
  for (const v1::Tensor& tensor : whole.tensors()) {
    auto layout = wire::FromProto(tensor.layout());
    if (!layout.ok()) return Annotate(layout.status(), "tensor " + Quote(tensor.name()));
    contents->tensors.emplace(tensor.name(),
                              Tensor{buffers.at(tensor.handle()), *std::move(layout)});
  }
  for (const v1::File& file : whole.files()) {
    ASSIGN_OR_RETURN(TensorLayout layout, wire::FromProto(file));
    contents->files.emplace(file.path(), Tensor{buffers.at(file.handle()), std::move(layout)});
  }
  return PrivateAccess::Make<Bundle>(contents);
}

absl::StatusOr<Bundle> internal::OpenAndRemember(const std::shared_ptr<Connection>& connection,
                                                 std::string_view name) {
  const Lease& lease = connection->lease();
  ASSIGN_OR_RETURN(Bundle bundle, OpenOnce(connection, name));
  connection->opened().Remember(bundle, lease);
  return bundle;
}

absl::StatusOr<Bundle> Client::Open(std::string_view name) const {
  return Recovering(connection_, [&] { return OpenAndRemember(connection_, name); });
}

absl::StatusOr<BundleInfo> Client::Move(std::string_view name, std::string_view device,
                                        const MoveOptions& options) const {
  RETURN_IF_ERROR(ExpectUtf8("the name", name));
  RETURN_IF_ERROR(ExpectUtf8("the device", device));
  v1::MoveRequest request;
  request.set_name(std::string(name));
  request.set_device(std::string(device));
  if (options.expected_version) request.set_expected_version(*options.expected_version);
  const internal::CallOptions no_deadline{.extra_timeout = std::nullopt, .stop = options.stop};
  RETURN_IF_ERROR(RecoverFirst(connection_, no_deadline));
  ASSIGN_OR_RETURN(const auto response, connection_->Call<v1::MoveResponse>(request, no_deadline));
  return wire::FromProto(response.bundle());
}

absl::StatusOr<BundleDescription> Client::DescribeBundle(std::string_view name) const {
  RETURN_IF_ERROR(ExpectUtf8("the name", name));
  v1::DescribeBundleRequest request;
  request.set_name(std::string(name));
  ASSIGN_OR_RETURN(const auto response,
                   internal::CallRecovering<v1::DescribeBundleResponse>(connection_, request));
  return wire::FromProto(response);
}

absl::StatusOr<std::vector<BundleInfo>> Client::List(std::string_view prefix) const {
  RETURN_IF_ERROR(ExpectUtf8("the prefix", prefix));
  std::vector<BundleInfo> bundles;
  v1::ListRequest request;
  request.set_prefix(std::string(prefix));
  do {
    ASSIGN_OR_RETURN(const auto page,
                     internal::CallRecovering<v1::ListResponse>(connection_, request));
    for (const v1::BundleInfo& info : page.bundles()) bundles.push_back(wire::FromProto(info));
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return bundles;
}

absl::StatusOr<UnpublishResult> Client::Unpublish(std::string_view name,
                                                  const UnpublishOptions& options) const {
  RETURN_IF_ERROR(ExpectUtf8("the name", name));
  v1::UnpublishRequest request;
  request.set_name(std::string(name));
  if (options.expected_version) request.set_expected_version(*options.expected_version);
  RETURN_IF_ERROR(RecoverFirst(connection_));
  ASSIGN_OR_RETURN(const auto response, connection_->Call<v1::UnpublishResponse>(request));
  return UnpublishResult{response.keeper_updated()};
}

}  // namespace gpumemd
