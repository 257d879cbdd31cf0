// The two kinds of memory that a GPU's streams can use. Each has a segment for every
// kVulkanSegmentBytes, so that a block may be larger than any allocation of the driver's.

#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "server/device/block.h"
#include "server/device/vulkan/heap.h"
#include "server/device/vulkan/segment.h"

namespace gpumemd::server::vulkan {

// Memory on a GPU.
class DeviceBlock final : public Block {
 public:
  static absl::StatusOr<std::unique_ptr<Block>> Create(const std::shared_ptr<Heap>& heap,
                                                       std::uint64_t size);
  static absl::StatusOr<std::unique_ptr<Block>> Import(const std::shared_ptr<Heap>& heap,
                                                       const UniqueFd& descriptor,
                                                       std::uint64_t size);
  ~DeviceBlock() override { heap_->Remove(size()); }

  absl::StatusOr<UniqueFd> Export(bool writable) const override;

  const std::shared_ptr<Context>& context() const { return heap_->context(); }
  std::span<const Segment> segments() const { return segments_; }

 private:
  DeviceBlock(std::shared_ptr<Heap> heap, std::uint64_t size)
      : Block(size), heap_(std::move(heap)) {
    heap_->Add(size);
  }

  const std::shared_ptr<Heap> heap_;
  std::vector<Segment> segments_;
};

// A host block that each GPU imports when it first needs it.
class PinnedBlock final : public Block {
 public:
  explicit PinnedBlock(std::unique_ptr<Block> host)
      : Block(host->size(), host->host_data()), host_(std::move(host)) {}

  absl::StatusOr<UniqueFd> Export(bool writable) const override { return host_->Export(writable); }

  // Whether other processes can map it.
  bool is_shared() const;
  // Imports the block on first use. A refusal is logged once, and never retried. Thread-safe.
  absl::StatusOr<std::span<const Segment>> SegmentsIn(const std::shared_ptr<Context>& context);

 private:
  absl::StatusOr<std::vector<Segment>> ImportInto(const std::shared_ptr<Context>& context) const;

  const std::unique_ptr<Block> host_;

  std::mutex mutex_;  // Guards what follows.
  std::map<const Context*, absl::StatusOr<std::vector<Segment>>> imports_;
};

}  // namespace gpumemd::server::vulkan
