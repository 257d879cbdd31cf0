#include "gpumemd/bundle_mapping.h"

#include <mutex>

#include "client/core/mapping.h"
#include "client/cpp/objects/exporter.h"
#include "client/cpp/objects/reference.h"

namespace gpumemd {
namespace {

absl::StatusOr<std::vector<core::TensorRef>> TensorRefsOf(const Bundle& bundle) {
  std::vector<core::TensorRef> refs;
  refs.reserve(bundle.tensors().size());
  for (const auto& [name, tensor] : bundle.tensors()) {
    const bool empty = tensor.layout.size_bytes() == 0;
    if (!empty) RETURN_IF_ERROR(internal::CheckUsable(tensor.buffer));
    refs.push_back({name, empty ? nullptr : tensor.buffer.handle().c_str(), tensor.layout});
  }
  return refs;
}

}  // namespace

struct BundleMapping::Contents {
  std::shared_ptr<core::Mapping> mapping;
  MappedTensors tensors;
  std::mutex remapping;  // Keeps the version that of the last Remap.
  std::atomic<std::uint64_t> version;
};

absl::StatusOr<BundleMapping> Bundle::Map() const {
  const auto& connection = internal::ConnectionOf(*this);
  const auto map = [&]() -> absl::StatusOr<std::shared_ptr<core::Mapping>> {
    ASSIGN_OR_RETURN(const auto refs, TensorRefsOf(*this));
    return core::Mapping::Create(connection->session(), refs, /*writable=*/false,
                                 internal::ExporterFor(*connection));
  };
  auto contents = std::make_shared<BundleMapping::Contents>();
  ASSIGN_OR_RETURN(contents->mapping, Recovering(connection, map));
  contents->version = info().version;
  for (const auto& [name, tensor] : tensors()) {
    const core::Mapping::Location location = contents->mapping->Locate(contents->tensors.size());
    const TensorLayout& layout = tensor.layout;
    contents->tensors.emplace_hint(contents->tensors.end(), name,
                                   MappedTensor{location.data, location.cuda_device, layout.dtype(),
                                                layout.shape(), layout.strides()});
  }
  return BundleMapping(std::move(contents));
}

const MappedTensors& BundleMapping::tensors() const { return contents_->tensors; }

absl::StatusOr<MappedTensor> BundleMapping::Find(std::string_view name) const {
  if (const auto found = tensors().find(name); found != tensors().end()) return found->second;
  return Error(Reason::kInvalidArgument, "the mapping has no tensor {}", Quote(name));
}

std::optional<std::uint64_t> BundleMapping::version() const {
  return contents_->mapping->mapped() ? std::optional(contents_->version.load()) : std::nullopt;
}

absl::Status BundleMapping::Unmap() const { return contents_->mapping->Unmap(); }

absl::Status BundleMapping::Remap(const Bundle& bundle) const {
  const auto& connection = internal::ConnectionOf(bundle);
  RETURN_IF_ERROR(connection->CheckUsable());
  const std::lock_guard lock(contents_->remapping);
  absl::Status status = Recovering(connection, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto refs, TensorRefsOf(bundle));
    return contents_->mapping->Remap(connection->session(), refs,
                                     internal::ExporterFor(*connection));
  });
  if (status.ok()) contents_->version = bundle.info().version;
  if (ReasonOf(status) != Reason::kLayoutMismatch) return status;
  return Annotate(status, Format("version {} of {} does not fit the mapping", bundle.info().version,
                                 Quote(bundle.info().name)));
}

}  // namespace gpumemd
