// Untyped memory that the daemon owns. client.h has the rules for errors, threads and timeouts.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gpumemd/info.h"
#include "gpumemd/mapping.h"
#include "gpumemd/stream.h"
#include "gpumemd/vulkan_memory.h"

namespace gpumemd {

// In all options, offsets and sizes count bytes, no size means "to the end", and no stream means
// the client's default streams.

struct AllocateOptions {
  // An id such as "cuda:1" or "cpu", or a UUID. Empty means the default device.
  std::string device = {};
  // Page-locked host memory, which GPUs reach at bus speed.
  bool pinned = false;
  // Give the buffer a block of its own. Otherwise one client's small buffers share blocks of 2 MiB.
  bool dedicated = false;
  // The buffer is going to be published. If small, it shares a block only with other such buffers
  // and with the client's small loads, so that mapping the bundle exposes no unpublished buffer.
  bool for_bundle = false;
};

struct ViewOptions {
  std::uint64_t offset = 0;
  std::optional<std::uint64_t> size = {};
  bool read_only = false;
};

// Reports a transfer's progress: periodically, and once on completion. It runs on the thread that
// started the transfer.
using Progress = std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)>;

struct TransferOptions {
  std::uint64_t offset = 0;
  // The transfer starts after the work that is queued on this stream.
  const Stream* stream = nullptr;
  Progress progress = {};
};

struct MemsetOptions {
  std::uint64_t offset = 0;
  std::optional<std::uint64_t> size = {};
  // The width of the value: 1, 2 or 4. It must divide the offset and the size.
  int value_bytes = 1;
  // It must be a stream of the buffer's device.
  const Stream* stream = nullptr;
  // Return when done, not when queued.
  bool wait = false;
};

struct CopyOptions {
  // Where the bytes go in the destination.
  std::uint64_t offset = 0;
  std::uint64_t source_offset = 0;
  // No size means to the end of the source.
  std::optional<std::uint64_t> size = {};
  // A stream of any device.
  const Stream* stream = nullptr;
  // Return when done, not when queued.
  bool wait = false;
};

// A handle to a range of memory that the daemon owns. Thread-safe. Copies share the handle, which
// is released with the last of them. The memory is freed once no handle, bundle, mapping or queued
// operation refers to it.
//
// A range that leaves the buffer fails with Reason::kOutOfRange, and a write to a read-only view or
// to published memory with Reason::kReadOnly.
class Buffer {
 public:
  // Moving copies, so a moved-from object stays valid.
  Buffer(const Buffer&) = default;
  Buffer& operator=(const Buffer&) = default;

  // A secret: any client of the tenant that knows it can Client::Retain the memory while this
  // buffer lives. A bundle's buffers get new handles when the client reconnects.
  const std::string& handle() const;
  std::uint64_t size() const;
  // The device, as the daemon last reported it. Client::Move can change that; Describe asks again.
  std::string device() const;
  // Whether it is pinned host memory, as the daemon last reported it.
  bool pinned() const;
  // Asks the daemon for the buffer's current state, which any client's Publish or Move can change.
  absl::StatusOr<BufferInfo> Describe() const;

  // Upload and Download wait for the earlier work of their stream, and return when complete. After
  // a failure the bytes of the destination are unspecified. They choose how the bytes travel:
  //
  // - From or to a PinnedBuffer: as one copy by the GPU.
  // - Up to 128 KiB: inside one call, or through staging while such transfers are frequent.
  // - More, over a Unix socket: through pinned staging that both processes map, on up to 10
  //   threads. A client has at most 256 MiB of it, taken on first need and returned after 2 s
  //   without use.
  // - Otherwise: over several gRPC connections. This is also the fallback if descriptors cannot be
  //   passed, the credentials may not map, or pinned memory has run out.
  absl::Status Upload(std::span<const std::byte> data, const TransferOptions& options = {}) const;
  absl::Status Download(std::span<std::byte> out, const TransferOptions& options = {}) const;
  // Downloads everything from the offset on.
  absl::StatusOr<std::vector<std::byte>> Download(const TransferOptions& options = {}) const;

  // Queues filling a range with `value`.
  absl::Status Memset(std::uint32_t value, const MemsetOptions& options = {}) const;
  // Queues a copy from `source`, which may be on any device. The ranges may overlap.
  absl::Status CopyFrom(const Buffer& source, const CopyOptions& options = {}) const;

  // Makes a new handle to the same memory, or to a part of it. It keeps the memory alive by itself.
  absl::StatusOr<Buffer> View(const ViewOptions& options = {}) const;
  // Returns a new handle to the same memory if that is on `device`, and otherwise a copy there.
  absl::StatusOr<Buffer> To(std::string_view device) const;

  // Waits for the default streams, and maps the memory into this process. Fails with
  // Reason::kNotLocal unless the client uses the daemon's Unix socket, and with
  // Reason::kUnsupported on a Vulkan device.
  absl::StatusOr<Mapping> Map(const MapOptions& options = {}) const;
  // Exports a buffer on a Vulkan device, for this process to import. Needs the daemon's Unix
  // socket.
  absl::StatusOr<VulkanMemory> ExportToVulkan(const MapOptions& options = {}) const;

  // Releases the handle now, for all copies. It succeeds if repeated, and if the lease has ended.
  absl::Status Release() const;

 private:
  friend struct internal::PrivateAccess;
  explicit Buffer(std::shared_ptr<internal::Reference> reference)
      : reference_(std::move(reference)) {}

  std::shared_ptr<internal::Reference> reference_;
};

}  // namespace gpumemd
