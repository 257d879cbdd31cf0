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
  // Memory that shares its block with nothing else, however small it is.
  bool dedicated = false;
  // Memory that is about to be published. If small, it shares a block only with other such memory,
  // so that those who map the bundle reach none of this client's unnamed buffers.
  bool for_bundle = false;
};

struct ViewOptions {
  std::uint64_t offset = 0;
  std::optional<std::uint64_t> size = {};
  bool read_only = false;
};

// Called on the transferring thread now and then, and once when all is done.
using Progress = std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)>;

struct TransferOptions {
  std::uint64_t offset = 0;
  // The stream whose queued work comes first.
  const Stream* stream = nullptr;
  Progress progress = {};
};

struct MemsetOptions {
  std::uint64_t offset = 0;
  std::optional<std::uint64_t> size = {};
  // The width of the value: 1, 2 or 4. It must divide the offset and the size.
  int value_bytes = 1;
  // One on the buffer's device.
  const Stream* stream = nullptr;
  // Return when done, not when queued.
  bool wait = false;
};

struct CopyOptions {
  std::uint64_t offset = 0;
  std::uint64_t source_offset = 0;
  std::optional<std::uint64_t> size = {};
  const Stream* stream = nullptr;
  bool wait = false;
};

// A handle to a range of memory that the daemon owns. Thread-safe. Copies share the handle, which
// is released with the last of them; the memory goes when nothing refers to it any more.
class Buffer {
 public:
  // A move copies, so that no Buffer is ever empty.
  Buffer(const Buffer&) = default;
  Buffer& operator=(const Buffer&) = default;

  // A secret: any client that is told it can Retain the memory while this buffer lives. A
  // bundle's changes when Client::Reconnect opens it again.
  const std::string& handle() const;
  std::uint64_t size() const;
  // These two are as last heard from the daemon: Client::Move takes published memory elsewhere.
  std::string device() const;
  bool pinned() const;
  // Asks the daemon, as any client can publish or move the memory at any time.
  absl::StatusOr<BufferInfo> Describe() const;

  // Transfers wait for earlier work and return when complete. After a failed one, the bytes of its
  // destination are unspecified. Publishing that memory during an upload fails with Reason::kBusy.
  absl::Status Upload(std::span<const std::byte> data, const TransferOptions& options = {}) const;
  absl::Status Download(std::span<std::byte> out, const TransferOptions& options = {}) const;
  // Everything from the offset on.
  absl::StatusOr<std::vector<std::byte>> Download(const TransferOptions& options = {}) const;

  absl::Status Memset(std::uint32_t value, const MemsetOptions& options = {}) const;
  // Between any two devices. The ranges may overlap.
  absl::Status CopyFrom(const Buffer& source, const CopyOptions& options = {}) const;

  // A new handle to the same memory, or to a part of it.
  absl::StatusOr<Buffer> View(const ViewOptions& options = {}) const;
  // A new handle to the same memory if that is on `device`, and otherwise a copy there.
  absl::StatusOr<Buffer> To(std::string_view device) const;

  // Waits for the default streams, and maps the memory. Needs the daemon's Unix socket.
  absl::StatusOr<Mapping> Map(const MapOptions& options = {}) const;
  // Takes the place of Map for a buffer on a Vulkan device.
  absl::StatusOr<VulkanMemory> ExportToVulkan(const MapOptions& options = {}) const;

  // Releases the handle now, for all copies. Repeating it is harmless, as is a restart before it.
  absl::Status Release() const;

 private:
  friend struct internal::PrivateAccess;
  explicit Buffer(std::shared_ptr<internal::Reference> reference)
      : reference_(std::move(reference)) {}

  std::shared_ptr<internal::Reference> reference_;
};

}  // namespace gpumemd
