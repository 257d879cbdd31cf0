#pragma once

#include <memory>

#include "common/base/bytes.h"
#include "common/base/unique_fd.h"
#include "server/device/vulkan/context.h"

namespace gpumemd::server::vulkan {

// One allocation of the driver's, with a buffer that covers it. Thread-safe.
class Segment {
 public:
  // The type of the device's own memory that has the largest heap.
  static absl::StatusOr<std::uint32_t> ChooseMemoryType(const std::shared_ptr<Context>& context);

  // Exportable if the device can export.
  static absl::StatusOr<Segment> Allocate(const std::shared_ptr<Context>& context,
                                          std::uint32_t memory_type, std::uint64_t size);
  // Imports what a segment from Allocate has exported, in any process.
  static absl::StatusOr<Segment> Import(const std::shared_ptr<Context>& context,
                                        std::uint32_t memory_type, std::uint64_t size,
                                        UniqueFd descriptor);
  // Imports whole pages of host memory, which must outlive the result.
  static absl::StatusOr<Segment> Pin(const std::shared_ptr<Context>& context, MutableBytes host);

  VkBuffer buffer() const { return buffer_.get(); }
  absl::StatusOr<UniqueFd> Export() const;

 private:
  explicit Segment(const std::shared_ptr<Context>& context)
      : context_(context), memory_(context), buffer_(context) {}

  // Returns the memory types that the buffer may have.
  absl::StatusOr<std::uint32_t> CreateBuffer(std::uint64_t size,
                                             VkExternalMemoryHandleTypeFlags handle_types);
  // `origin` says what the memory is to be exported as or imported from.
  absl::Status AllocateMemory(std::uint32_t memory_type, std::uint64_t size, const void* origin);
  // Allocates memory that is dedicated to the buffer. NVIDIA's driver takes 2 ms for a GiB of that,
  // and 15 ms for other memory.
  absl::Status AllocateDedicated(std::uint32_t memory_type, std::uint64_t size, const void* origin);
  absl::Status Bind();

  std::shared_ptr<Context> context_;
  Object<VkDeviceMemory, &Instance::FreeMemory> memory_;
  Object<VkBuffer, &Instance::DestroyBuffer> buffer_;
  // Memory that was imported cannot be exported again, so it keeps this.
  UniqueFd imported_;
};

}  // namespace gpumemd::server::vulkan
