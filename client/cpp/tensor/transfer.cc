#include <algorithm>

#include "client/cpp/objects/reference.h"
#include "client/cpp/objects/requests.h"
#include "client/cpp/transfer/multi_call_write.h"
#include "common/base/bytes.h"
#include "common/base/range.h"

namespace gpumemd {
namespace {

constexpr std::uint64_t kScratchBytes = 64 * kMiB;

// Cuts `tensor` into pieces that fit the scratch memory, in row-major order.
absl::Status ForEachPiece(const Tensor& tensor,
                          absl::FunctionRef<absl::Status(const Tensor&)> visit) {
  if (tensor.layout.size_bytes() <= kScratchBytes) return visit(tensor);
  const std::int64_t extent = tensor.layout.shape().front();
  const auto rows =
      static_cast<std::int64_t>(kScratchBytes / (tensor.layout.size_bytes() / extent));
  for (std::int64_t row = 0; row < extent; row += std::max<std::int64_t>(rows, 1)) {
    ASSIGN_OR_RETURN(const Tensor piece,
                     rows == 0 ? tensor.Select(0, row) : tensor.Slice(0, {row, row + rows}));
    RETURN_IF_ERROR(ForEachPiece(piece, visit));
  }
  return absl::OkStatus();
}

// Beside the tensor, so that only packed bytes cross the bus; on the host if there is no room.
absl::StatusOr<Buffer> AllocateScratch(const Tensor& tensor) {
  const auto& connection = internal::ConnectionOf(tensor);
  const auto allocate = [&](const std::string& device) -> absl::StatusOr<Buffer> {
    v1::AllocateRequest request =
        internal::AllocateRequest(std::min(tensor.layout.size_bytes(), kScratchBytes), {device});
    request.set_staging(true);
    ASSIGN_OR_RETURN(const auto response, connection->Call<v1::AllocateResponse>(request));
    return AdoptBuffer(connection, response.buffer());
  };
  ASSIGN_OR_RETURN(const BufferInfo info, tensor.buffer.Describe());  // It may have been moved.
  absl::StatusOr<Buffer> scratch = allocate(info.device);
  return ReasonOf(scratch.status()) == Reason::kOutOfMemory ? allocate("cpu") : scratch;
}

// Calls `move` with each piece, a row-major tensor like it in scratch memory, and the offset of its
// bytes among all.
absl::Status ThroughScratch(
    const Tensor& tensor, const Progress& progress,
    absl::FunctionRef<absl::Status(const Tensor&, const Tensor&, std::uint64_t)> move) {
  ASSIGN_OR_RETURN(const Buffer scratch, AllocateScratch(tensor));
  std::uint64_t done = 0;
  return ForEachPiece(tensor, [&](const Tensor& piece) -> absl::Status {
    ASSIGN_OR_RETURN(const TensorLayout packed,
                     TensorLayout::Make(piece.layout.dtype(), piece.layout.shape()));
    RETURN_IF_ERROR(move(piece, {scratch, packed}, done));
    done += packed.size_bytes();
    if (progress) progress(done, tensor.layout.size_bytes());
    return absl::OkStatus();
  });
}

absl::Status CheckTransfer(const Tensor& tensor, std::uint64_t size, std::string_view action) {
  const TensorLayout& layout = tensor.layout;
  if (size != layout.size_bytes()) {
    return Error(Reason::kInvalidArgument, "{} of a tensor: expected {} bytes, found {}", action,
                 layout.size_bytes(), size);
  }
  return Range::Within(tensor.buffer.size(), layout.begin_byte(),
                       layout.end_byte() - layout.begin_byte(), action)
      .status();
}

}  // namespace

absl::Status Tensor::Upload(std::span<const std::byte> data, const Progress& progress) const {
  RETURN_IF_ERROR(CheckTransfer(*this, data.size(), "upload"));
  if (layout.contiguous()) {
    return buffer.Upload(data, {.offset = layout.offset_bytes(), .progress = progress});
  }
  internal::MultiCallWrite write(*internal::ConnectionOf(*this));
  // One piece is written by one call.
  if (data.size() > kScratchBytes) RETURN_IF_ERROR(write.Begin({this, 1}));
  const auto move = [data](const Tensor& piece, const Tensor& packed, std::uint64_t offset) {
    RETURN_IF_ERROR(packed.Upload(data.subspan(offset, packed.layout.size_bytes())));
    RETURN_IF_ERROR(piece.CopyFrom(packed));
    // Unlike Synchronize, this waits for the default streams alone.
    const absl::StatusOr<Event> copied = internal::ClientOf(piece.buffer).RecordEvent();
    return copied.ok() ? copied->Synchronize() : copied.status();
  };
  RETURN_IF_ERROR(ThroughScratch(*this, progress, move));
  return write.End();
}

absl::Status Tensor::Download(std::span<std::byte> out, const Progress& progress) const {
  RETURN_IF_ERROR(CheckTransfer(*this, out.size(), "download"));
  if (layout.contiguous()) {
    return buffer.Download(out, {.offset = layout.offset_bytes(), .progress = progress});
  }
  return ThroughScratch(*this, progress,
                        [out](const Tensor& piece, const Tensor& packed, std::uint64_t offset) {
                          RETURN_IF_ERROR(packed.CopyFrom(piece));
                          return packed.Download(out.subspan(offset, packed.layout.size_bytes()));
                        });
}

absl::StatusOr<std::vector<std::byte>> Tensor::Download() const {
  RETURN_IF_ERROR(CheckTransfer(*this, layout.size_bytes(), "download"));
  std::vector<std::byte> out(layout.size_bytes());
  RETURN_IF_ERROR(Download(out));
  return out;
}

}  // namespace gpumemd
