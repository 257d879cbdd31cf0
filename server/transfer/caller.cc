#include "server/transfer/caller.h"

#include <functional>

#include "common/status.h"
#include "server/transfer/operations.h"

namespace gpumemd::server {
namespace {

BufferInfo InfoOf(std::string handle, const View& view) {
  return {.handle = std::move(handle),
          .device = view.device().info().id,
          .size_bytes = view.size(),
          .read_only = !view.writable() || view.storage()->sealed(),
          .pinned = view.storage()->pinned()};
}

Transfer KindOfCopy(const Storage& to, const Storage& from) {
  if (to.staging() == from.staging()) return Transfer::kCopy;
  return from.staging() ? Transfer::kSharedUpload : Transfer::kSharedDownload;
}

// The lease that `id` is from. Null if it has ended, and another tenant's is as good as ended.
std::shared_ptr<Lease> OwnerOf(const Id& id, const Caller& caller) {
  std::shared_ptr<Lease> owner = caller.engine().leases().Find(id.lease);
  return owner && owner->options().tenant == caller.lease().options().tenant ? owner : nullptr;
}

}  // namespace

template <typename T>
absl::StatusOr<Id> Caller::ParseOwn(std::string_view text) const {
  ASSIGN_OR_RETURN(const Id id, Id::Parse(text, kKindOf<T>, lease_.token().instance));
  if (id.lease == lease_.token().lease) return id;
  if (!OwnerOf(id, *this)) {
    return Error(Reason::kOtherLease, "the {} belonged to another lease, and ended with it",
                 KindName(id.kind));
  }
  return Error(Reason::kOtherLease, "the {} belongs to another lease{}", KindName(id.kind),
               id.kind == Id::Kind::kHandle ? "; Retain it to get one of your own" : "");
}

template <typename T>
absl::StatusOr<T> Caller::FindOwn(std::string_view text) const {
  ASSIGN_OR_RETURN(const Id id, ParseOwn<T>(text));
  absl::StatusOr<T> found = lease_.Find<T>(id.secret);
  if (!found.ok()) RETURN_IF_ERROR(lease_.status());
  return found;
}

template <typename T>
absl::StatusOr<T> Caller::FindInTenant(std::string_view text) const {
  ASSIGN_OR_RETURN(const Id id, Id::Parse(text, kKindOf<T>, lease_.token().instance));
  if (const std::shared_ptr<Lease> owner = OwnerOf(id, *this)) return owner->Find<T>(id.secret);
  return Error(Reason::kUnknownHandle, "the {}'s lease has ended", KindName(id.kind));
}

template <typename T>
absl::Status Caller::Remove(std::string_view text) {
  ASSIGN_OR_RETURN(const Id id, ParseOwn<T>(text));
  lease_.Remove<T>(id.secret);
  return absl::OkStatus();
}

absl::StatusOr<View> Caller::FindHandle(std::string_view handle) const {
  return FindOwn<View>(handle);
}

absl::StatusOr<Plan> Caller::FindPlan(std::string_view plan) const { return FindOwn<Plan>(plan); }

absl::StatusOr<UserStream> Caller::FindStream(std::string_view stream) const {
  if (stream.empty()) return UserStream{nullptr, lease_.default_timeline()};
  return FindOwn<UserStream>(stream);
}

absl::StatusOr<BufferInfo> Caller::AddHandle(View view) {
  BufferInfo info = InfoOf({}, view);
  ASSIGN_OR_RETURN(info.handle, Add(std::move(view)));
  return info;
}

absl::StatusOr<View> Caller::NewStorage(std::uint64_t size, std::string_view device,
                                        StorageOptions options) {
  ASSIGN_OR_RETURN(const auto pool, engine_.pools().FindPool(device, options.pinned));
  if (lease_.options().read_only && !options.staging) {
    return Error(Reason::kPermissionDenied, "read-only credentials cannot allocate memory");
  }
  ASSIGN_OR_RETURN(auto arena, lease_.ArenaFor(pool, options.for_bundle));
  if (options.dedicated) arena = std::make_shared<Arena>(pool, lease_.account());
  const auto create = [&] {
    return Storage::Create(arena, size, options.staging, lease_.budget(),
                           *lease_.default_timeline(), interrupt_);
  };
  auto storage = create();
  if (ReasonOf(storage.status()) == Reason::kOutOfMemory &&
      engine_.inherited_mappings().DropEnded()) {
    storage = create();
  }
  RETURN_IF_ERROR(storage);
  return View(*std::move(storage));
}

absl::Status Caller::Abandon(std::uint64_t call) {
  if (call == 0) return Error(Reason::kInvalidArgument, "no call has the sequence number 0");
  lease_.Abandon(call);
  return absl::OkStatus();
}

absl::StatusOr<BufferInfo> Caller::Allocate(std::uint64_t size, std::string_view device,
                                            StorageOptions options) {
  ASSIGN_OR_RETURN(View view, NewStorage(size, device, options));
  // Large ones take long enough to be given up, and nobody would then learn the handle.
  if (size > kBlockBytes) RETURN_IF_ERROR(interrupt_());
  return AddHandle(std::move(view));
}

absl::StatusOr<BufferInfo> Caller::Retain(const Extent& extent, bool read_only) {
  ASSIGN_OR_RETURN(const View whole, FindInTenant<View>(extent.handle));
  ASSIGN_OR_RETURN(View view, whole.Slice(extent.offset, extent.size, "view"));
  read_only |= lease_.options().read_only && !ParseOwn<View>(extent.handle).ok();
  return AddHandle(read_only ? view.ReadOnly() : std::move(view));
}

absl::Status Caller::Release(std::string_view handle) { return Remove<View>(handle); }

absl::StatusOr<BufferInfo> Caller::Describe(std::string_view handle) {
  ASSIGN_OR_RETURN(const View view, FindInTenant<View>(handle));
  return InfoOf(std::string(handle), view);
}

absl::Status Caller::AwaitEarlierWork(const View& view, std::string_view stream) {
  ASSIGN_OR_RETURN(const UserStream earlier, FindStream(stream));
  RETURN_IF_ERROR(earlier.timeline->Wait(interrupt_));
  return Await(view.storage()->zeroed(), interrupt_);
}

absl::Status Caller::BeginWrite(std::string_view handle, const WholeWrite& write) {
  ASSIGN_OR_RETURN(const View whole, FindHandle(handle));
  ASSIGN_OR_RETURN(const View target, whole.WritableSlice(write.offset, write.size, "write"));
  return lease_.writes().Begin(write.id, target);
}

absl::StatusOr<Upload> Caller::BeginUpload(const Extent& extent, std::string_view stream,
                                           std::optional<WholeWrite> part_of) {
  ASSIGN_OR_RETURN(const View whole, FindHandle(extent.handle));
  ASSIGN_OR_RETURN(View target, whole.WritableSlice(extent.offset, extent.size, "upload"));
  if (part_of) RETURN_IF_ERROR(BeginWrite(extent.handle, *part_of));
  RETURN_IF_ERROR(AwaitEarlierWork(target, stream));
  ASSIGN_OR_RETURN(Upload upload, Upload::Begin(std::move(target), engine_.staging().get(),
                                                lease_.tenant().transferred(Transfer::kUpload)));
  if (part_of) {
    upload.OnFinish(std::bind_front(&OpenWrites::Advance, &lease_.writes(), part_of->id));
  }
  return upload;
}

absl::StatusOr<Download> Caller::BeginDownload(const Extent& extent, std::string_view stream) {
  ASSIGN_OR_RETURN(const View whole, FindHandle(extent.handle));
  ASSIGN_OR_RETURN(View source, whole.Slice(extent.offset, extent.size, "download"));
  RETURN_IF_ERROR(AwaitEarlierWork(source, stream));
  return Download::Begin(std::move(source), engine_.staging().get(), engine_.lender(),
                         lease_.tenant().transferred(Transfer::kDownload));
}

absl::Status Caller::SubmitWrite(const View& target, Timeline& timeline, Device& device,
                                 absl::FunctionRef<Operation()> make, bool wait) {
  if (target.size() == 0) return wait ? timeline.Wait(interrupt_) : absl::OkStatus();
  ASSIGN_OR_RETURN(const Fence write, target.storage()->SubmitWrite(target.range(), [&] {
    return timeline.Submit(device, make());
  }));
  if (!wait) return absl::OkStatus();
  RETURN_IF_ERROR(Await(write, interrupt_));
  return timeline.failure();
}

absl::Status Caller::Memset(const Extent& extent, std::uint32_t value, std::uint32_t width,
                            Ordering ordering) {
  ASSIGN_OR_RETURN(const View whole, FindHandle(extent.handle));
  ASSIGN_OR_RETURN(const View target, whole.WritableSlice(extent.offset, extent.size, "memset"));
  ASSIGN_OR_RETURN(const Pattern pattern, Pattern::For(target, value, width));
  ASSIGN_OR_RETURN(const UserStream stream, FindStream(ordering.stream));
  if (stream.device != nullptr && stream.device != &target.device()) {
    return Error(Reason::kInvalidArgument, "the stream is on {}, but the buffer is on {}",
                 stream.device->info().id, target.device().info().id);
  }
  const auto make = [&] { return MemsetOperation(target, pattern); };
  return SubmitWrite(target, *stream.timeline, target.device(), make, ordering.wait);
}

absl::Status Caller::Copy(std::string_view to, std::uint64_t to_offset, const Extent& from,
                          Ordering ordering, std::optional<WholeWrite> part_of) {
  ASSIGN_OR_RETURN(const View whole_target, FindHandle(to));
  ASSIGN_OR_RETURN(const View whole_source, FindHandle(from.handle));
  ASSIGN_OR_RETURN(const View source, whole_source.Slice(from.offset, from.size, "copy source"));
  ASSIGN_OR_RETURN(const View target,
                   whole_target.WritableSlice(to_offset, source.size(), "copy destination"));
  if (part_of) RETURN_IF_ERROR(BeginWrite(to, *part_of));
  RETURN_IF_ERROR(CopyViews(target, source, ordering));
  if (part_of) lease_.writes().Advance(part_of->id, target);
  Count(KindOfCopy(*target.storage(), *source.storage()), source.size());
  return absl::OkStatus();
}

absl::Status Caller::CopyViews(const View& to, const View& from, Ordering ordering) {
  ASSIGN_OR_RETURN(const UserStream stream, FindStream(ordering.stream));
  Device& device = CopyDevice(to, from);
  const auto make = [&] { return CopyOperation(to, from, device, engine_.staging()); };
  return SubmitWrite(to, *stream.timeline, device, make, ordering.wait);
}

absl::Status Caller::Synchronize(std::string_view stream) {
  if (stream.empty()) return lease_.Synchronize(interrupt_);
  ASSIGN_OR_RETURN(const UserStream found, FindStream(stream));
  return found.timeline->Synchronize(interrupt_);
}

absl::StatusOr<CreatedStream> Caller::CreateStream(std::string_view device) {
  ASSIGN_OR_RETURN(Device* const home, engine_.pools().FindDevice(device));
  auto timeline = std::make_shared<Timeline>(*home, engine_.executor(), lease_.budget());
  ASSIGN_OR_RETURN(std::string id, Add(UserStream{home, std::move(timeline)}));
  return CreatedStream{std::move(id), home->info().id};
}

absl::Status Caller::DestroyStream(std::string_view stream) { return Remove<UserStream>(stream); }

absl::StatusOr<std::string> Caller::RecordEvent(std::string_view stream) {
  ASSIGN_OR_RETURN(const UserStream found, FindStream(stream));
  ASSIGN_OR_RETURN(Fence event, found.timeline->Mark());
  return Add(std::move(event));
}

absl::Status Caller::WaitEvent(std::string_view event, std::string_view stream) {
  ASSIGN_OR_RETURN(Fence awaited, FindInTenant<Fence>(event));
  ASSIGN_OR_RETURN(const UserStream waiter, FindStream(stream));
  return waiter.timeline->Mark(std::move(awaited)).status();
}

absl::StatusOr<bool> Caller::QueryEvent(std::string_view event, bool wait) {
  ASSIGN_OR_RETURN(const Fence found, FindInTenant<Fence>(event));
  if (!wait && !found->Poll()) return false;
  RETURN_IF_ERROR(Await(found, interrupt_));
  return true;
}

absl::Status Caller::DropEvent(std::string_view event) { return Remove<Fence>(event); }

absl::Status Caller::DestroyCopyPlan(std::string_view plan) { return Remove<Plan>(plan); }

absl::StatusOr<OpenedBundle> Caller::Open(const std::string& name) {
  ASSIGN_OR_RETURN(const auto bundle, engine_.bundles().Get(KeyOf(name)));
  OpenedBundle opened{bundle->CurrentInfo(), bundle->manifest};
  constexpr std::uint64_t kBufferInfoBytes = 192;
  opened.charge = std::make_shared<Charge>(lease_.budget());
  RETURN_IF_ERROR(opened.charge->Add(kBufferInfoBytes * bundle->buffers.size()));
  for (const View& buffer : bundle->buffers) {
    absl::StatusOr<BufferInfo> added = AddHandle(buffer);
    if (!added.ok()) {
      for (const BufferInfo& earlier : opened.buffers) Release(earlier.handle).IgnoreError();
      return added.status();
    }
    opened.buffers.push_back(*std::move(added));
  }
  return opened;
}

absl::StatusOr<Claimed> Caller::TakeClaim(const std::string& name, BundleTable::Deadline deadline) {
  RETURN_IF_ERROR(ValidateBundleName(name));
  ASSIGN_OR_RETURN(auto outcome, engine_.bundles().TakeClaim(KeyOf(name), deadline, interrupt_));
  if (const auto* bundle = std::get_if<BundleTable::Entry>(&outcome)) {
    return (*bundle)->CurrentInfo();
  }
  auto* claim = std::get_if<Claim>(&outcome);
  if (claim == nullptr) return Claimed();
  RETURN_IF_ERROR(interrupt_());  // A claim that nobody learns of would hold up all others.
  return Add(std::move(*claim));
}

absl::Status Caller::DropClaim(std::string_view claim) { return Remove<Claim>(claim); }

absl::StatusOr<std::optional<BundleInfo>> Caller::WaitForVersion(const std::string& name,
                                                                 std::uint64_t after,
                                                                 BundleTable::Deadline deadline) {
  RETURN_IF_ERROR(ValidateBundleName(name));
  ASSIGN_OR_RETURN(const auto bundle,
                   engine_.bundles().WaitForVersion(KeyOf(name), after, deadline, interrupt_));
  return bundle ? std::optional(bundle->CurrentInfo()) : std::nullopt;
}

}  // namespace gpumemd::server
