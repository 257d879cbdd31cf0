#include "common/base/layout.h"

#include <algorithm>
#include <array>
#include <limits>

namespace gpumemd {
namespace {

__extension__ using Int128 = __int128;

struct DtypeEntry {
  std::string_view name;
  int bits;
};

// Indexed by Dtype.
constexpr auto kDtypes = std::to_array<DtypeEntry>({
    {"", 0},        {"BOOL", 8},    {"U8", 8},      {"U16", 16},        {"U32", 32},
    {"U64", 64},    {"I8", 8},      {"I16", 16},    {"I32", 32},        {"I64", 64},
    {"F16", 16},    {"BF16", 16},   {"F32", 32},    {"F64", 64},        {"C64", 64},
    {"C128", 128},  {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8},
    {"F8_E8M0", 8}, {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"F4", 4},
});

const DtypeEntry& EntryFor(Dtype dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  return kDtypes.at(index < kDtypes.size() ? index : 0);
}

// Far beyond any memory, and small enough that sums and products with a width fit 64 bits.
constexpr std::int64_t kMaxElements = std::int64_t{1} << 54;

StatusOr<std::vector<std::int64_t>> RowMajorStrides(const std::vector<std::int64_t>& shape) {
  std::vector<std::int64_t> strides(shape.size());
  Int128 stride = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    strides[i] = static_cast<std::int64_t>(stride);
    stride *= std::max<std::int64_t>(shape[i], 1);
    if (shape[i] < 0 || stride > kMaxElements) {
      return Error(Reason::kInvalidArgument, "shape [{}] is {}", Join(shape),
                   shape[i] < 0 ? "negative" : "too large");
    }
  }
  return strides;
}

}  // namespace

std::string_view DtypeName(Dtype dtype) { return EntryFor(dtype).name; }

int DtypeBits(Dtype dtype) { return EntryFor(dtype).bits; }

StatusOr<StridedLayout> internal::LayoutBuilder::Make(Dtype dtype, std::vector<std::int64_t> shape,
                                                      std::vector<std::int64_t> strides,
                                                      std::uint64_t offset_bytes) {
  const std::int64_t bits = DtypeBits(dtype);
  if (bits == 0) return Error(Reason::kInvalidArgument, "the dtype is missing or unknown");
  if (shape.size() > StridedLayout::kMaxRank) {
    return Error(Reason::kInvalidArgument, "rank {} exceeds {}", shape.size(),
                 StridedLayout::kMaxRank);
  }
  if (!strides.empty() && strides.size() != shape.size()) {
    return Error(Reason::kInvalidArgument, "expected {} strides, found {}", shape.size(),
                 strides.size());
  }
  ASSIGN_OR_RETURN(auto row_major, RowMajorStrides(shape));

  StridedLayout layout;
  layout.dtype_ = dtype;
  layout.shape_ = std::move(shape);
  layout.strides_ = strides.empty() ? std::move(row_major) : std::move(strides);
  layout.offset_bytes_ = layout.begin_byte_ = layout.end_byte_ = offset_bytes;

  // How far the elements reach below and above the first one.
  std::int64_t count = 1;
  Int128 below = 0;
  Int128 above = 0;
  for (std::size_t i = 0; i < layout.shape_.size(); ++i) {
    count *= layout.shape_[i];
    const Int128 reach = static_cast<Int128>(layout.shape_[i] - 1) * layout.strides_[i];
    (reach < 0 ? below : above) += reach < 0 ? -reach : reach;
  }
  if (count == 0) return layout;
  if (below + above > kMaxElements || offset_bytes > std::numeric_limits<std::int64_t>::max()) {
    return Error(Reason::kOutOfRange, "strides [{}] at offset {} overflow", Join(layout.strides_),
                 offset_bytes);
  }
  layout.size_bytes_ = count * bits / 8;
  if (bits % 8 != 0 && (count * bits % 8 != 0 || !layout.contiguous())) {
    return Error(Reason::kInvalidArgument,
                 "a tensor of {} must be contiguous and fill whole bytes; this has {} elements",
                 DtypeName(dtype), count);
  }
  const std::uint64_t bytes_below = static_cast<std::uint64_t>(below) * bits / 8;
  if (bytes_below > offset_bytes) {
    return Error(Reason::kOutOfRange, "strides [{}] reach {} bytes below offset {}",
                 Join(layout.strides_), bytes_below, offset_bytes);
  }
  layout.begin_byte_ -= bytes_below;
  layout.end_byte_ += static_cast<std::uint64_t>(above + 1) * bits / 8;
  return layout;
}

bool StridedLayout::contiguous() const {
  if (std::ranges::find(shape_, 0) != shape_.end()) return true;
  std::int64_t expected = 1;
  for (std::size_t i = shape_.size(); i-- > 0;) {
    if (shape_[i] != 1 && strides_[i] != expected) return false;
    expected *= shape_[i];
  }
  return true;
}

}  // namespace gpumemd
