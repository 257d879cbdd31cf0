#include "gpumemd/buffer.h"

#include "client/core/vulkan_export.h"
#include "client/cpp/objects/exporter.h"
#include "client/cpp/objects/reference.h"
#include "client/cpp/objects/requests.h"
#include "client/cpp/transfer/transfer.h"
#include "common/base/range.h"
#include "common/device_name.h"
#include "common/wire/messages.h"

namespace gpumemd {

using internal::ClientOf;

namespace {

absl::Status Completed(const absl::Status& status, std::uint64_t size, const Progress& progress) {
  if (status.ok() && progress) progress(size, size);
  return status;
}

}  // namespace

const std::string& Buffer::handle() const { return reference_->id(); }
std::string Buffer::device() const { return reference_->device(); }
std::uint64_t Buffer::size() const { return reference_->size(); }
bool Buffer::pinned() const { return reference_->pinned(); }

absl::StatusOr<BufferInfo> Buffer::Describe() const {
  RETURN_IF_ERROR(reference_->CheckUsable());
  v1::DescribeRequest request;
  request.set_handle(handle());
  ASSIGN_OR_RETURN(const auto response,
                   reference_->connection()->Call<v1::DescribeResponse>(request));
  BufferInfo info = wire::FromProto(response.buffer());
  reference_->Update(info);
  return info;
}

absl::Status Buffer::Upload(Bytes data, const TransferOptions& options) const {
  // Checked here as well as in the daemon, which sees only one stripe at a time.
  RETURN_IF_ERROR(Range::Within(size(), options.offset, data.size(), "upload"));
  RETURN_IF_ERROR(reference_->CheckUsable());
  return Completed(internal::UploadTo(*this, data, options), data.size(), options.progress);
}

absl::Status Buffer::Download(MutableBytes out, const TransferOptions& options) const {
  RETURN_IF_ERROR(Range::Within(size(), options.offset, out.size(), "download"));
  RETURN_IF_ERROR(reference_->CheckUsable());
  return Completed(internal::DownloadFrom(*this, out, options), out.size(), options.progress);
}

absl::StatusOr<std::vector<std::byte>> Buffer::Download(const TransferOptions& options) const {
  ASSIGN_OR_RETURN(const Range range, Range::Within(size(), options.offset, {}, "download"));
  std::vector<std::byte> out(range.size());
  RETURN_IF_ERROR(Download(out, options));
  return out;
}

absl::Status Buffer::Memset(std::uint32_t value, const MemsetOptions& options) const {
  return reference_->connection()
      ->Call<v1::MemsetResponse>(internal::MemsetRequest(handle(), value, options))
      .status();
}

absl::Status Buffer::CopyFrom(const Buffer& source, const CopyOptions& options) const {
  RETURN_IF_ERROR(source.reference_->CheckUsable());
  return reference_->connection()
      ->Call<v1::CopyResponse>(internal::CopyRequest(handle(), source.handle(), options))
      .status();
}

absl::StatusOr<Buffer> Buffer::View(const ViewOptions& options) const {
  RETURN_IF_ERROR(reference_->CheckUsable());
  return ClientOf(*this).Retain(handle(), options);
}

absl::StatusOr<Buffer> Buffer::To(std::string_view device) const {
  const Client client = ClientOf(*this);
  ASSIGN_OR_RETURN(const auto devices, client.ListDevices());
  ASSIGN_OR_RETURN(const std::size_t index, FindDevice(devices, device));
  ASSIGN_OR_RETURN(const BufferInfo info, Describe());  // It may have been moved.
  if (devices[index].id == info.device) return View();
  ASSIGN_OR_RETURN(Buffer copy, client.Allocate(size(), {.device = devices[index].id}));
  RETURN_IF_ERROR(copy.CopyFrom(*this));
  return copy;
}

absl::StatusOr<Mapping> Buffer::Map(const MapOptions& options) const {
  ASSIGN_OR_RETURN(const auto mappings, ClientOf(*this).Map({this, 1}, options));
  return mappings.front();
}

absl::StatusOr<VulkanMemory> Buffer::ExportToVulkan(const MapOptions& options) const {
  RETURN_IF_ERROR(reference_->CheckUsable());
  internal::Connection& connection = *reference_->connection();
  ASSIGN_OR_RETURN(const auto exported,
                   core::VulkanExport::Create(connection.session(), handle().c_str(),
                                              options.writable, internal::ExporterFor(connection)));
  ASSIGN_OR_RETURN(const auto devices, ClientOf(*this).ListDevices());
  ASSIGN_OR_RETURN(const std::size_t index, FindDevice(devices, exported->device()));
  VulkanMemory memory{.device = devices[index], .owner = exported};
  for (const auto& [descriptor, size, offset, length] : exported->allocations()) {
    memory.allocations.push_back({descriptor.get(), size, offset, length});
  }
  return memory;
}

absl::Status Buffer::Release() const { return reference_->Release(); }

}  // namespace gpumemd
