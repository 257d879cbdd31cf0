// Element types, and how a tensor's elements lie in a buffer.

#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace gpumemd {

// Little-endian. The values are those of the protocol's Dtype.
enum class Dtype : std::uint8_t {
  kBool = 1,
  kU8,
  kU16,
  kU32,
  kU64,
  kI8,
  kI16,
  kI32,
  kI64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kC64,
  kC128,
  kF8E4M3,
  kF8E5M2,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  kF8E8M0,
  kF6E2M3,
  kF6E3M2,
  kF4,
};

// The name that safetensors uses, such as "BF16"; empty for a value that is no Dtype.
std::string_view DtypeName(Dtype dtype);

// The width of an element; 0 for a value that is no Dtype.
int DtypeBits(Dtype dtype);

namespace internal {
struct LayoutBuilder;
}

// A dtype, shape, strides and offset whose arithmetic is known not to overflow. TensorLayout::Make
// makes one.
class StridedLayout {
 public:
  static constexpr std::size_t kMaxRank = 64;

  Dtype dtype() const { return dtype_; }
  const std::vector<std::int64_t>& shape() const { return shape_; }
  const std::vector<std::int64_t>& strides() const { return strides_; }
  std::uint64_t offset_bytes() const { return offset_bytes_; }

  // The size of the elements if they were packed.
  std::uint64_t size_bytes() const { return size_bytes_; }
  // All elements lie in the bytes [begin_byte(), end_byte()) of the buffer.
  std::uint64_t begin_byte() const { return begin_byte_; }
  std::uint64_t end_byte() const { return end_byte_; }
  // Whether the elements are packed in row-major order.
  bool contiguous() const;

  bool operator==(const StridedLayout&) const = default;

 private:
  friend struct internal::LayoutBuilder;
  StridedLayout() = default;

  Dtype dtype_{Dtype::kU8};
  std::vector<std::int64_t> shape_;
  std::vector<std::int64_t> strides_;
  std::uint64_t offset_bytes_ = 0;
  std::uint64_t size_bytes_ = 0;
  std::uint64_t begin_byte_ = 0;
  std::uint64_t end_byte_ = 0;
};

}  // namespace gpumemd
