#include "client/cli/tensor_reader.h"

#include <algorithm>

#include "common/size.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

constexpr std::uint64_t kWindowBytes = 128 * kMiB;
constexpr std::uint64_t kReadAheadBytes = kMiB;

}  // namespace

absl::Status TensorReader::Read(const Tensor& tensor) {
  const TensorLayout& layout = tensor.layout;
  return layout.contiguous() ? ReadRange(tensor.buffer, layout.begin_byte(), layout.end_byte())
                             : ReadStrided(tensor);
}

absl::Status TensorReader::ReadRange(const Buffer& buffer, std::uint64_t begin, std::uint64_t end) {
  while (begin < end) {
    if (handle_ != buffer.handle() || begin < begin_ || begin >= begin_ + window_.size()) {
      handle_.clear();
      window_.resize(
          std::min(std::clamp(end - begin, kReadAheadBytes, kWindowBytes), buffer.size() - begin));
      RETURN_IF_ERROR(buffer.Download(window_, {.offset = begin}));
      handle_ = buffer.handle();
      begin_ = begin;
    }
    const std::uint64_t size = std::min(end, begin_ + window_.size()) - begin;
    RETURN_IF_ERROR(sink_(Bytes(window_).subspan(begin - begin_, size)));
    begin += size;
  }
  return absl::OkStatus();
}

absl::Status TensorReader::ReadStrided(const Tensor& tensor) {
  const std::uint64_t size = tensor.layout.size_bytes();
  if (size <= kWindowBytes) {
    handle_.clear();
    window_.resize(size);
    RETURN_IF_ERROR(tensor.Download(window_));
    return sink_(window_);
  }
  // As many rows at a time as fit; a row that does not fit is cut in the same way.
  const std::int64_t rows = tensor.layout.shape().front();
  const auto step = static_cast<std::int64_t>(kWindowBytes / (size / rows));
  for (std::int64_t row = 0; row < rows; row += std::max<std::int64_t>(step, 1)) {
    ASSIGN_OR_RETURN(const Tensor part, step == 0
                                            ? tensor.Select(0, row)
                                            : tensor.Slice(0, {.start = row, .stop = row + step}));
    RETURN_IF_ERROR(Read(part));
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::cli
