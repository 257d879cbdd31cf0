#include "client/cpp/bundles/manifest.h"

#include <grpcpp/impl/codegen/proto_utils.h>

#include "client/cpp/session/transport.h"
#include "common/base/bytes.h"
#include "common/wire/messages.h"

namespace gpumemd::internal {
namespace {

// A message is complete once it has grown to this.
constexpr std::size_t kManifestMessageBytes = 256 * kKiB;

}  // namespace

absl::Status CheckNameAndMetadata(std::string_view name, const Metadata& metadata) {
  for (const auto& [key, value] : metadata) {
    RETURN_IF_ERROR(ExpectUtf8("a metadata key", key));
    RETURN_IF_ERROR(ExpectUtf8("a metadata value", value));
  }
  return ExpectUtf8("the name", name);
}

absl::StatusOr<Manifest> Manifest::Start(std::string_view name, const PublishOptions& options) {
  RETURN_IF_ERROR(CheckNameAndMetadata(name, options.metadata));
  Manifest manifest;
  v1::PublishHeader& header = *manifest.messages_.front().mutable_header();
  header.set_name(std::string(name));
  header.mutable_metadata()->insert(options.metadata.begin(), options.metadata.end());
  if (options.expected_version) header.set_expected_version(*options.expected_version);
  header.set_copy(options.copy);
  header.set_dedicated(options.copy && options.dedicated);
  header.set_durability(static_cast<v1::Durability>(options.durability));
  for (const auto& [path, file] : options.files) RETURN_IF_ERROR(manifest.AddFile(path, file));
  return manifest;
}

absl::Status Manifest::AddFile(const std::string& path, const Tensor& file) {
  RETURN_IF_ERROR(ExpectUtf8("a file's path", path));
  const TensorLayout& layout = file.layout;
  if (layout.dtype() != Dtype::kU8 || layout.shape().size() != 1 || !layout.contiguous()) {
    return Error(Reason::kInvalidArgument, "the file {} is not a row of bytes", Quote(path));
  }
  v1::File& entry = *MessageWithRoom().add_files();
  entry = wire::ToProto(path, file.buffer.handle(), layout);
  last_message_bytes_ += entry.ByteSizeLong();
  v1::PublishHeader& header = *messages_.front().mutable_header();
  header.set_file_count(header.file_count() + 1);
  return absl::OkStatus();
}

v1::PublishRequest& Manifest::MessageWithRoom() {
  if (last_message_bytes_ >= kManifestMessageBytes) {
    messages_.emplace_back();
    last_message_bytes_ = 0;
  }
  return messages_.back();
}

absl::Status Manifest::Add(const std::string& name, const Buffer& buffer,
                           const TensorLayout& layout) {
  RETURN_IF_ERROR(ExpectUtf8("a tensor's name", name));
  v1::Tensor& entry = *MessageWithRoom().add_tensors();
  entry.set_name(name);
  entry.set_handle(buffer.handle());
  *entry.mutable_layout() = wire::ToProto(layout);
  last_message_bytes_ += entry.ByteSizeLong();
  v1::PublishHeader& header = *messages_.front().mutable_header();
  header.set_tensor_count(header.tensor_count() + 1);
  return absl::OkStatus();
}

absl::StatusOr<BundleInfo> Manifest::Publish(Connection& connection) const {
  v1::PublishResponse response;
  CallOptions options;
  if (connection.info().has_state_dir &&
      messages_.front().header().durability() == v1::DURABILITY_UNSPECIFIED) {
    options.extra_timeout = std::nullopt;
  }
  const auto send = [&](Attempt& attempt) {
    const auto writer =
        attempt.Writer<v1::PublishRequest>("/gpumemd.v1.DaemonService/Publish", response);
    for (const v1::PublishRequest& message : messages_) {
      if (!writer->Write(message)) break;
    }
    writer->WritesDone();
    return writer->Finish();
  };
  RETURN_IF_ERROR(connection.calls().Streaming(messages_.front(), send, options));
  return wire::FromProto(response.bundle());
}

}  // namespace gpumemd::internal
