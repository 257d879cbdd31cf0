#include "client/cpp/transfer/transfer.h"

#include "client/cpp/objects/batch_runner.h"
#include "client/cpp/objects/reference.h"
#include "client/cpp/objects/requests.h"
#include "client/cpp/transfer/grpc_transfer.h"

namespace gpumemd::internal {
namespace {

core::Monitor MonitorFor(std::uint64_t size, const Progress& progress) {
  if (!progress) return {};
  return [size, &progress](std::uint64_t done) {
    progress(done, size);
    return OkStatus();
  };
}

// Completes `transfer`, whose local end is set, and moves it through shared memory if it can.
// Pinned memory that no ring carries is moved by a Copy call. Returns false if the bytes must
// travel over gRPC.
absl::StatusOr<bool> TryLocally(const Buffer& buffer, const TransferOptions& options,
                                core::Transfer& transfer) {
  Connection& connection = *ConnectionOf(buffer);
  transfer.handle = buffer.handle();
  transfer.offset = options.offset;
  if (options.stream != nullptr) transfer.stream = options.stream->id();
  if (const auto* memory = std::get_if<std::byte*>(&transfer.local)) {
    if (auto pinned = connection.pinned().Find({*memory, transfer.size})) transfer.local = *pinned;
  }
  ASSIGN_OR_RETURN(const bool done, core::TransferLocally(connection.session(), transfer));
  const auto* pinned = std::get_if<core::PinnedLocation>(&transfer.local);
  if (done || pinned == nullptr) return done;

  const auto [to_offset, from_offset] = transfer.is_upload
                                            ? std::pair(transfer.offset, pinned->offset)
                                            : std::pair(pinned->offset, transfer.offset);
  const CopyOptions copy{to_offset, from_offset, transfer.size, options.stream, /*wait=*/true};
  RETURN_IF_ERROR(connection.Call<v1::CopyResponse>(
      transfer.is_upload ? CopyRequest(buffer.handle(), pinned->handle, copy)
                         : CopyRequest(pinned->handle, buffer.handle(), copy)));
  return true;
}

}  // namespace

absl::Status UploadTo(const Buffer& buffer, Bytes data, const TransferOptions& options) {
  core::Transfer transfer{.is_upload = true,
                          .local = const_cast<std::byte*>(data.data()),
                          .size = data.size(),
                          .monitor = MonitorFor(data.size(), options.progress)};
  ASSIGN_OR_RETURN(const bool done, TryLocally(buffer, options, transfer));
  if (done) return absl::OkStatus();
  if (data.size() > core::kInlineBytes) {
    return UploadOverGrpc(*ConnectionOf(buffer), transfer, data);
  }
  Batch batch;
  batch.Upload(buffer, data, options);
  return RunAsOneCall(ConnectionOf(buffer), batch).status();
}

absl::Status DownloadFrom(const Buffer& buffer, MutableBytes out, const TransferOptions& options) {
  core::Transfer transfer{
      .local = out.data(), .size = out.size(), .monitor = MonitorFor(out.size(), options.progress)};
  ASSIGN_OR_RETURN(const bool done, TryLocally(buffer, options, transfer));
  if (done) return absl::OkStatus();
  if (out.size() > core::kInlineBytes) {
    return DownloadOverGrpc(*ConnectionOf(buffer), transfer, out);
  }
  Batch batch;
  batch.Download(buffer, out, options);
  return RunAsOneCall(ConnectionOf(buffer), batch).status();
}

absl::Status Fill(const Buffer& buffer, const core::Reader& read, const Progress& progress,
                  const std::stop_token& stop) {
  const auto monitor = [&](std::uint64_t done) {
    if (stop.stop_requested()) return Error(Reason::kCancelled, "the transfer was stopped");
    if (progress) progress(done, buffer.size());
    return OkStatus();
  };
  core::Transfer transfer{
      .is_upload = true, .local = read, .size = buffer.size(), .monitor = monitor};
  ASSIGN_OR_RETURN(const bool done, TryLocally(buffer, {}, transfer));
  return done ? absl::OkStatus() : FillOverGrpc(*ConnectionOf(buffer), transfer, read);
}

}  // namespace gpumemd::internal
