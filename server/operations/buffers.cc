#include "server/operations/buffers.h"

namespace gpumemd::server {
namespace {

BufferInfo InfoOf(std::string handle, const View& view) {
  return {.handle = std::move(handle),
          .device = view.device().info().id,
          .size_bytes = view.size(),
          .read_only = !view.writable() || view.storage()->sealed(),
          .pinned = view.storage()->pinned()};
}

}  // namespace

absl::StatusOr<BufferInfo> AddHandle(Caller& caller, View view) {
  BufferInfo info = InfoOf({}, view);
  ASSIGN_OR_RETURN(info.handle, caller.Add(std::move(view)));
  return info;
}

absl::StatusOr<BufferInfo> Allocate(Caller& caller, std::uint64_t size, std::string_view device,
                                    StorageOptions options) {
  ASSIGN_OR_RETURN(View view, caller.NewStorage(size, device, options));
  // Large ones take long enough to be given up, and nobody would then learn the handle.
  if (size > kBlockBytes) RETURN_IF_ERROR(caller.interrupt()());
  return AddHandle(caller, std::move(view));
}

absl::StatusOr<BufferInfo> Retain(Caller& caller, const Extent& extent, bool read_only) {
  ASSIGN_OR_RETURN(const View whole, caller.FindInTenant<View>(extent.handle));
  ASSIGN_OR_RETURN(View view, whole.Slice(extent.offset, extent.size, "view"));
  read_only |=
      caller.lease().options().read_only && !caller.ParseOwn(extent.handle, Id::Kind::kHandle).ok();
  return AddHandle(caller, read_only ? view.ReadOnly() : std::move(view));
}

absl::StatusOr<BufferInfo> Describe(Caller& caller, std::string_view handle) {
  ASSIGN_OR_RETURN(const View view, caller.FindInTenant<View>(handle));
  return InfoOf(std::string(handle), view);
}

}  // namespace gpumemd::server
