#pragma once

#include <atomic>
#include <memory>

#include "server/device/vulkan/context.h"

namespace gpumemd::server::vulkan {

// The memory that a GPU's blocks come from, and its budget. Thread-safe.
class Heap {
 public:
  // A software renderer has `software_bytes`, whatever it reports.
  Heap(std::shared_ptr<Context> context, std::uint32_t memory_type, std::uint64_t software_bytes);

  const std::shared_ptr<Context>& context() const { return context_; }
  std::uint32_t memory_type() const { return memory_type_; }
  std::uint64_t total_bytes() const { return total_bytes_; }
  // Only a driver with VK_EXT_memory_budget tells what other processes use.
  std::uint64_t FreeBytes() const;

  // Blocks count themselves.
  void Add(std::uint64_t bytes) { used_bytes_ += bytes; }
  void Remove(std::uint64_t bytes) { used_bytes_ -= bytes; }

 private:
  const std::shared_ptr<Context> context_;
  const std::uint32_t memory_type_;
  const std::uint32_t index_;
  const std::uint64_t total_bytes_;
  std::atomic<std::uint64_t> used_bytes_ = 0;
};

}  // namespace gpumemd::server::vulkan
