#pragma once

#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

#include "gpumemd/client.h"

namespace gpumemd {

template <typename T>
concept Element = std::is_trivially_copyable_v<T> && !std::is_const_v<T>;

namespace internal {
// count * width, unless that overflows.
absl::StatusOr<std::uint64_t> BytesOf(std::uint64_t count, std::size_t width);
absl::Status ExpectLength(std::string_view action, std::uint64_t expected, std::uint64_t found);
absl::Status ExpectWholeElements(std::uint64_t bytes, std::size_t width);
}  // namespace internal

// A Buffer that holds an array of T. Its sizes and offsets count elements, and otherwise its
// methods are those of Buffer. Thread-safe. Copies share the buffer.
template <Element T>
class TypedBuffer {
 public:
  static absl::StatusOr<TypedBuffer> Allocate(const Client& client, std::uint64_t size,
                                              const AllocateOptions& options = {}) {
    const absl::StatusOr<std::uint64_t> bytes = internal::BytesOf(size, sizeof(T));
    return bytes.ok() ? From(client.Allocate(*bytes, options)) : bytes.status();
  }

  // Fails unless the buffer holds a whole number of elements.
  static absl::StatusOr<TypedBuffer> From(const absl::StatusOr<Buffer>& buffer) {
    if (!buffer.ok()) return buffer.status();
    absl::Status status = internal::ExpectWholeElements(buffer->size(), sizeof(T));
    if (!status.ok()) return status;
    return TypedBuffer(*buffer);
  }

  const Buffer& buffer() const { return buffer_; }
  std::uint64_t size() const { return buffer_.size() / sizeof(T); }

  // Upload, Download and CopyFrom take exactly size() elements, and otherwise fail with
  // Reason::kInvalidArgument. For fewer, use a View.
  absl::Status Upload(std::span<const T> data) const {
    const absl::Status status = internal::ExpectLength("upload", size(), data.size());
    return status.ok() ? buffer_.Upload(std::as_bytes(data)) : status;
  }
  absl::Status Download(std::span<T> out) const {
    const absl::Status status = internal::ExpectLength("download", size(), out.size());
    return status.ok() ? buffer_.Download(std::as_writable_bytes(out)) : status;
  }
  absl::Status CopyFrom(const TypedBuffer& source) const {
    const absl::Status status = internal::ExpectLength("copy", size(), source.size());
    return status.ok() ? buffer_.CopyFrom(source.buffer_) : status;
  }

  absl::StatusOr<std::vector<T>> Download() const {
    std::vector<T> out(size());
    absl::Status status = Download(out);
    if (!status.ok()) return status;
    return out;
  }

  // Queues setting every element to `value`.
  absl::Status Fill(const T& value) const
    requires(sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4)
  {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof(T));
    return buffer_.Memset(bits, {.value_bytes = sizeof(T)});
  }

  absl::StatusOr<TypedBuffer> View(std::uint64_t offset, std::uint64_t size) const {
    const absl::StatusOr<std::uint64_t> offset_bytes = internal::BytesOf(offset, sizeof(T));
    const absl::StatusOr<std::uint64_t> size_bytes = internal::BytesOf(size, sizeof(T));
    if (!offset_bytes.ok()) return offset_bytes.status();
    if (!size_bytes.ok()) return size_bytes.status();
    return From(buffer_.View({.offset = *offset_bytes, .size = *size_bytes}));
  }

  absl::StatusOr<TypedBuffer> To(std::string_view device) const { return From(buffer_.To(device)); }

 private:
  explicit TypedBuffer(const Buffer& buffer) : buffer_(buffer) {}

  Buffer buffer_;
};

}  // namespace gpumemd
