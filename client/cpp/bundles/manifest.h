#pragma once

#include <string_view>
#include <vector>

#include "client/cpp/session/connection.h"

namespace gpumemd::internal {

absl::Status CheckNameAndMetadata(std::string_view name, const Metadata& metadata);

// The messages of one Publish call. The tensors keep the order in which they are added.
class Manifest {
 public:
  static absl::StatusOr<Manifest> Start(std::string_view name, const PublishOptions& options);

  absl::Status Add(const std::string& name, const Buffer& buffer, const TensorLayout& layout);
  absl::StatusOr<BundleInfo> Publish(Connection& connection) const;

 private:
  Manifest() = default;

  absl::Status AddFile(const std::string& path, const Tensor& file);
  v1::PublishRequest& MessageWithRoom();

  std::vector<v1::PublishRequest> messages_{1};
  std::size_t last_message_bytes_ = 0;
};

}  // namespace gpumemd::internal
