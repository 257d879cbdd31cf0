#pragma once

#include <span>

#include "gpumemd/typed_buffer.h"

namespace gpumemd {

// A zeroed array of fixed length in pinned host memory that this process and the daemon share.
// Upload from it and Download into it, whole or in part, and the bytes move at bus speed with no
// staging. Needs the daemon's Unix socket. Copies share the array.
template <Element T>
class PinnedBuffer {
  static_assert(alignof(T) <= 256, "storage is aligned to 256 bytes");

 public:
  static absl::StatusOr<PinnedBuffer> Allocate(const Client& client, std::uint64_t size) {
    const auto typed = TypedBuffer<T>::Allocate(client, size, {.pinned = true});
    if (!typed.ok()) return typed.status();
    const auto mapping = typed->buffer().Map({.writable = true});
    if (!mapping.ok()) return mapping.status();
    return PinnedBuffer(typed->buffer(), *mapping);
  }

  T* data() const { return reinterpret_cast<T*>(mapping_.data()); }
  std::size_t size() const { return mapping_.size() / sizeof(T); }
  std::span<T> span() const { return {data(), size()}; }
  T* begin() const { return data(); }
  T* end() const { return data() + size(); }
  T& operator[](std::size_t index) const { return data()[index]; }

  // The same memory as a Buffer, for queued copies. Call Client::Synchronize after those, before
  // touching the array again.
  const Buffer& buffer() const { return buffer_; }

 private:
  PinnedBuffer(const Buffer& buffer, const Mapping& mapping) : buffer_(buffer), mapping_(mapping) {}

  Buffer buffer_;
  Mapping mapping_;
};

}  // namespace gpumemd
