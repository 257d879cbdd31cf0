#pragma once

#include <atomic>
#include <memory>

#include "server/device/vulkan/block.h"
#include "server/device/vulkan/commands.h"

namespace gpumemd::server::vulkan {

// Proof that submissions have run: each ends by writing a number of its own to host memory. A fence
// is no proof, as Linux also signals those of work that a reset of the GPU has cancelled, and Mesa
// may notice only at the next submission. Thread-safe.
class Receipts {
 public:
  static absl::StatusOr<std::unique_ptr<Receipts>> Create(const std::shared_ptr<Context>& context);

  // Returns the number.
  std::uint32_t Append(Commands& commands);
  // Only after the commands' fence.
  bool Has(std::uint32_t number) const;

 private:
  explicit Receipts(std::unique_ptr<Block> words) : words_(std::move(words)) {}

  // There are far more words than submissions can be running.
  std::uint64_t OffsetOf(std::uint32_t number) const {
    return std::uint64_t{number} * sizeof number % words_.size();
  }

  PinnedBlock words_;
  VkBuffer buffer_ = VK_NULL_HANDLE;
  std::atomic<std::uint32_t> last_ = 0;
};

}  // namespace gpumemd::server::vulkan
