#include "client/cpp/local/transfer.h"

#include <algorithm>
#include <cstring>

#include "client/cpp/batch_runner.h"
#include "client/cpp/local/streaming_copy.h"
#include "client/cpp/multi_call_write.h"
#include "client/cpp/reference.h"
#include "client/cpp/requests.h"
#include "client/cpp/stripes.h"
#include "common/host.h"

namespace gpumemd::internal {
namespace {

// More threads than this only queue for the bus, and take CPUs from the daemon.
constexpr unsigned kMaxWorkers = 12;
// A shorter one does not pay for its call and its thread.
constexpr std::uint64_t kShortestLocalStripe = 2 * kMiB;
// A longer transfer is bound by the memory's bandwidth, and gains nothing from the CPU's caches.
constexpr std::uint64_t kLongestCached = 64 * kMiB;

// Each copy has the client's deadline, so nothing else need watch for a stall.
StripePlan StripesFor(std::uint64_t size) {
  static const unsigned workers = std::min(AvailableCpus(), kMaxWorkers);
  const std::uint64_t share = RoundUp(size / workers, kShortestLocalStripe);
  return {size, std::clamp(share, kShortestLocalStripe, Staging::kSlotBytes),
          static_cast<int>(workers)};
}

class LocalTransfer {
 public:
  // One of `from` and `to` is the caller's memory, and the other is null.
  LocalTransfer(Connection& connection, const Buffer& buffer, const std::byte* from, std::byte* to,
                std::uint64_t size, const TransferOptions& options)
      : connection_(connection),
        buffer_(buffer),
        from_(from),
        to_(to),
        size_(size),
        options_(options) {}

  std::optional<absl::Status> Run() {
    if (size_ == 0) return std::nullopt;
    if (const auto pinned = connection_.mapper().FindPinned({from_ ? from_ : to_, size_})) {
      return Copy(pinned->buffer->id(), pinned->offset, 0, size_);
    }
    if (size_ <= kInlineBytes && !connection_.staging().PaysFor(size_)) return std::nullopt;
    if (!CanTransferLocally(connection_)) return std::nullopt;
    if (size_ <= kShortestLocalStripe) return MoveThroughSlot(0, size_);

    MultiCallWrite write(connection_);
    if (from_ != nullptr) whole_ = write.Declare(options_.offset, size_);
    absl::Status status = RunStripes(
        connection_.executor(), StripesFor(size_), options_.progress,
        [this](const Stripe& stripe) { return MoveThroughSlot(stripe.offset, stripe.size); });
    // A retried Copy keeps its sequence number, and so takes effect once.
    if (status.ok()) write.MarkCovered();
    return status;
  }

 private:
  absl::Status MoveThroughSlot(std::uint64_t offset, std::uint64_t size) {
    ASSIGN_OR_RETURN(auto slot, connection_.staging().Take());
    if (from_ != nullptr) CopyOnCpu(slot->mapping.data(), from_ + offset, size);
    absl::Status status = Copy(slot->handle, 0, offset, size);
    if (to_ != nullptr && status.ok()) CopyOnCpu(to_ + offset, slot->mapping.data(), size);
    connection_.staging().Return(std::move(slot), /*reusable=*/status.ok());
    return status;
  }

  void CopyOnCpu(std::byte* to, const std::byte* from, std::uint64_t size) const {
    if (size_ > kLongestCached) {
      StreamingCopy(to, from, size);
    } else {
      std::memcpy(to, from, size);
    }
  }

  // Between pinned memory and the buffer, in the transfer's direction.
  absl::Status Copy(const std::string& pinned, std::uint64_t pinned_offset, std::uint64_t offset,
                    std::uint64_t size) {
    CopyOptions copy{options_.offset + offset, pinned_offset, size, options_.stream, /*wait=*/true};
    if (to_ != nullptr) std::swap(copy.offset, copy.source_offset);
    v1::CopyRequest request = to_ != nullptr ? CopyRequest(pinned, buffer_.handle(), copy)
                                             : CopyRequest(buffer_.handle(), pinned, copy);
    if (whole_) *request.mutable_part_of() = *whole_;
    return connection_.Call<v1::CopyResponse>(request).status();
  }

  Connection& connection_;
  const Buffer& buffer_;
  const std::byte* const from_;
  std::byte* const to_;
  const std::uint64_t size_;
  const TransferOptions& options_;
  std::optional<v1::Write> whole_;  // Of an upload in several calls.
};

}  // namespace

std::optional<std::string> ObstacleToLocalTransfers(Connection& connection) {
  if (!connection.options().shared_memory) return "shared_memory is off";
  if (!connection.address().is_unix()) return "this client uses TCP";
  if (!connection.info().may_map) return "these credentials may not map memory";
  auto slot = connection.staging().Take();
  if (!slot.ok()) return MessageOf(slot.status());
  connection.staging().Return(*std::move(slot), /*reusable=*/true);
  return std::nullopt;
}

std::optional<absl::Status> UploadLocally(Connection& connection, const Buffer& buffer, Bytes data,
                                          const TransferOptions& options) {
  return LocalTransfer(connection, buffer, data.data(), nullptr, data.size(), options).Run();
}

std::optional<absl::Status> DownloadLocally(Connection& connection, const Buffer& buffer,
                                            MutableBytes out, const TransferOptions& options) {
  return LocalTransfer(connection, buffer, nullptr, out.data(), out.size(), options).Run();
}

absl::Status FillLocally(Connection& connection, const Buffer& buffer, const Source& source) {
  StripePlan plan = StripesFor(buffer.size());
  plan.stop = source.stop;
  MultiCallWrite write(connection);
  const v1::Write whole = write.Declare(0, buffer.size());
  const auto move = [&](const Stripe& stripe) -> absl::Status {
    ASSIGN_OR_RETURN(auto slot, connection.staging().Take());
    absl::Status status = source.read(stripe.offset, {slot->mapping.data(), stripe.size});
    if (status.ok()) {
      v1::CopyRequest request =
          CopyRequest(buffer.handle(), slot->handle,
                      {.offset = stripe.offset, .size = stripe.size, .wait = true});
      *request.mutable_part_of() = whole;
      status = connection.Call<v1::CopyResponse>(request).status();
    }
    connection.staging().Return(std::move(slot), /*reusable=*/status.ok());
    return status;
  };
  RETURN_IF_ERROR(RunStripes(connection.executor(), plan, source.progress, move));
  write.MarkCovered();
  return absl::OkStatus();
}

}  // namespace gpumemd::internal
