#include "server/operations/copies.h"

#include <functional>

#include "server/operations/streams.h"
#include "server/transfer/copy_and_memset.h"

namespace gpumemd::server {
namespace {

absl::Status OpenWrite(Caller& caller, const View& whole, const WholeWrite& write) {
  ASSIGN_OR_RETURN(const View target, whole.WritableSlice(write.offset, write.size, "write"));
  return caller.lease().writes().Begin(write.id, target);
}

absl::Status SubmitWrite(Caller& caller, const View& target, Timeline& timeline, Device& device,
                         absl::FunctionRef<Operation()> make, bool wait) {
  if (target.size() == 0) return wait ? timeline.Wait(caller.interrupt()) : absl::OkStatus();
  ASSIGN_OR_RETURN(const Fence write, target.storage()->SubmitWrite(target.range(), [&] {
    Operation operation = make();
    if (!device.is_cpu()) operation.urgency = wait ? Urgency::kAwaited : Urgency::kBackground;
    return timeline.Submit(device, std::move(operation));
  }));
  if (!wait) return absl::OkStatus();
  RETURN_IF_ERROR(Await(write, caller.interrupt()));
  return timeline.failure();
}

}  // namespace

absl::Status BeginWrite(Caller& caller, std::string_view handle, const WholeWrite& write) {
  ASSIGN_OR_RETURN(const View whole, caller.Find<View>(handle));
  return OpenWrite(caller, whole, write);
}

absl::StatusOr<Upload> BeginUpload(Caller& caller, const Extent& extent, std::string_view stream,
                                   std::optional<WholeWrite> part_of) {
  ASSIGN_OR_RETURN(const View whole, caller.Find<View>(extent.handle));
  ASSIGN_OR_RETURN(View target, whole.WritableSlice(extent.offset, extent.size, "upload"));
  if (part_of) RETURN_IF_ERROR(OpenWrite(caller, whole, *part_of));
  RETURN_IF_ERROR(AwaitEarlierWork(caller, target, stream));
  ASSIGN_OR_RETURN(Upload upload,
                   Upload::Begin(std::move(target), caller.engine().staging().get(),
                                 caller.lease().tenant().transferred(Transfer::kUpload)));
  if (part_of) {
    upload.OnFinish(std::bind_front(&OpenWrites::Advance, &caller.lease().writes(), part_of->id));
  }
  return upload;
}

absl::StatusOr<Download> BeginDownload(Caller& caller, const Extent& extent,
                                       std::string_view stream) {
  ASSIGN_OR_RETURN(const View whole, caller.Find<View>(extent.handle));
  ASSIGN_OR_RETURN(View source, whole.Slice(extent.offset, extent.size, "download"));
  RETURN_IF_ERROR(AwaitEarlierWork(caller, source, stream));
  return Download::Begin(std::move(source), caller.engine().staging().get(),
                         caller.engine().lender(),
                         caller.lease().tenant().transferred(Transfer::kDownload));
}

absl::Status Memset(Caller& caller, const Extent& extent, std::uint32_t value, std::uint32_t width,
                    Ordering ordering) {
  ASSIGN_OR_RETURN(const View whole, caller.Find<View>(extent.handle));
  ASSIGN_OR_RETURN(const View target, whole.WritableSlice(extent.offset, extent.size, "memset"));
  ASSIGN_OR_RETURN(const Pattern pattern, Pattern::For(target, value, width));
  ASSIGN_OR_RETURN(const UserStream stream, caller.FindStream(ordering.stream));
  if (stream.device != nullptr && stream.device != &target.device()) {
    return Error(Reason::kInvalidArgument, "the stream is on {}, but the buffer is on {}",
                 stream.device->info().id, target.device().info().id);
  }
  const auto make = [&] { return MemsetOperation(target, pattern); };
  return SubmitWrite(caller, target, *stream.timeline, target.device(), make, ordering.wait);
}

absl::Status Copy(Caller& caller, std::string_view to, std::uint64_t to_offset, const Extent& from,
                  Ordering ordering, std::optional<WholeWrite> part_of) {
  ASSIGN_OR_RETURN(const View whole_target, caller.Find<View>(to));
  ASSIGN_OR_RETURN(const View whole_source, caller.Find<View>(from.handle));
  ASSIGN_OR_RETURN(const View source, whole_source.Slice(from.offset, from.size, "copy source"));
  ASSIGN_OR_RETURN(const View target,
                   whole_target.WritableSlice(to_offset, source.size(), "copy destination"));
  if (part_of) RETURN_IF_ERROR(OpenWrite(caller, whole_target, *part_of));
  RETURN_IF_ERROR(CopyViews(caller, target, source, ordering));
  if (part_of) caller.lease().writes().Advance(part_of->id, target);
  caller.Count(KindOfCopy(target, source), source.size());
  return absl::OkStatus();
}

Transfer KindOfCopy(const View& to, const View& from) {
  if (to.storage()->staging() == from.storage()->staging()) return Transfer::kCopy;
  return from.storage()->staging() ? Transfer::kSharedUpload : Transfer::kSharedDownload;
}

absl::Status CopyViews(Caller& caller, const View& to, const View& from, Ordering ordering) {
  ASSIGN_OR_RETURN(const UserStream stream, caller.FindStream(ordering.stream));
  Device& device = CopyDevice(to, from);
  const auto make = [&] { return CopyOperation(to, from, device, caller.engine().staging()); };
  return SubmitWrite(caller, to, *stream.timeline, device, make, ordering.wait);
}

}  // namespace gpumemd::server
