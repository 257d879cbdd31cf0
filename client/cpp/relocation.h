// Small buffers share blocks, so the next version of a bundle may have them at other offsets, or in
// other company. To take the old version's addresses, they are copied to where they lay before.

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "client/cpp/placement.h"

namespace gpumemd::internal {

// ExportRequest.wanted_offsets, for the buffers that were alone in a small block of `old`. The
// daemon relocates those by itself.
std::map<std::size_t, std::uint64_t> WantedOffsets(const Placement& old, const BufferList& list);

// The bytes of a buffer that one tensor spans, and where they must go.
struct Relocation {
  std::size_t buffer;
  std::uint64_t source_offset;
  std::uint64_t size;
  Placement::Spot destination;
};

// What must be copied for `tensors`, which lie as `found`, to lie as `expected`; sorted by
// destination. Empty if copies of small blocks cannot do that. The layouts must be equal.
std::vector<Relocation> PlanRelocations(const Tensors& tensors, const Placement& expected,
                                        const Placement& found);

// Queues the copies into new blocks of staging, and points `list` at those.
absl::Status Relocate(std::span<const Relocation> relocations, const Placement& expected,
                      BufferList& list);

}  // namespace gpumemd::internal
