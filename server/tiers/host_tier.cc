#include "server/tiers/host_tier.h"

#include <algorithm>

#include "common/status.h"
#include "server/tiers/chunks.h"
#include "server/tiers/gpu_packer.h"

namespace gpumemd::server {
namespace {

// The writers' speed is bound by the kernel, which clears each page, and by the driver, which pins
// it.
constexpr int kHostWriters = 14;
constexpr std::uint64_t kReaderScratchBytes = 96 * kMiB;
// Each segment takes a descriptor, in the keeper too.
constexpr std::uint64_t kSegmentBytes = 128 * kMiB;
constexpr std::uint64_t kMostSegments = 256;

std::uint64_t BytesOf(const HostCopy::Segment& segment) {
  return segment.chunks.back().position + segment.chunks.back().packed_size;
}

// A segment ends after the first chunk that nearly fills a block, as the rest of that is wasted.
HostCopy CutIntoSegments(const std::vector<Chunk>& chunks) {
  const std::uint64_t least =
      std::max(kSegmentBytes, chunks.size() * packing::kChunkBytes / kMostSegments);
  HostCopy copy;
  std::uint64_t position = 0;
  for (const Chunk& chunk : chunks) {
    const bool nearly_full = RoundUp(position, kBlockBytes) - position <= kBlockBytes / 8;
    if (copy.segments.empty() || position >= (nearly_full ? least : 2 * least)) {
      copy.segments.emplace_back();
      position = 0;
    }
    copy.segments.back().chunks.emplace_back(chunk).position = position;
    position += RoundUp(chunk.packed_size, Chunk::kAlignment);
  }
  return copy;
}

PackingTeam WritingTeam(const Blocks& blocks, StagingPool* staging) {
  return {kHostWriters, blocks, staging, kLeastScratchBytes};
}

// One thread keeps the bus busy, if the GPU has kernels and room for their scratch memory.
PackingTeam ReadingTeam(const Blocks& blocks, StagingPool* staging) {
  const auto can_unpack = [](const auto& block) {
    BlockPool& pool = *block->arena()->pool();
    return pool.device().is_cpu() ||
           (pool.device().has_packing_kernels() && pool.ExpectRoom(kReaderScratchBytes, {}).ok());
  };
  if (!std::ranges::all_of(blocks, can_unpack)) return WritingTeam(blocks, staging);
  return {1, blocks, staging, kReaderScratchBytes};
}

}  // namespace

absl::StatusOr<HostCopy> PlanHostCopy(const Bundle& bundle, StagingPool* staging,
                                      Interrupt interrupt) {
  std::vector<Chunk> chunks = PlanChunks(bundle);
  const Blocks blocks = bundle.footprint->BlocksOf(bundle.buffers);
  const auto measure = [&](int, Packers& packers, std::uint64_t index) -> absl::Status {
    ASSIGN_OR_RETURN(Packer * packer, packers.For(chunks[index]));
    return packer->Measure(chunks[index]);
  };
  RETURN_IF_ERROR(WritingTeam(blocks, staging).Run(chunks.size(), measure, interrupt));
  return CutIntoSegments(chunks);
}

std::uint64_t PlannedBytes(const HostCopy& copy) {
  std::uint64_t bytes = 0;
  for (const auto& segment : copy.segments) bytes += RoundUp(BytesOf(segment), kBlockBytes);
  return bytes;
}

absl::Status WriteHostCopy(
    const Bundle& bundle, HostCopy& copy,
    absl::FunctionRef<absl::StatusOr<std::shared_ptr<Storage>>(std::uint64_t)> allocate,
    StagingPool* staging, Interrupt interrupt) {
  const Blocks blocks = bundle.footprint->BlocksOf(bundle.buffers);
  const auto write = [&](int, Packers& packers, std::uint64_t index) -> absl::Status {
    HostCopy::Segment& segment = copy.segments[index];
    ASSIGN_OR_RETURN(segment.storage, allocate(BytesOf(segment)));
    for (Chunk& chunk : segment.chunks) {
      ASSIGN_OR_RETURN(Packer * packer, packers.For(chunk));
      RETURN_IF_ERROR(
          packer->Pack(chunk, segment.storage->allocation()->address() + chunk.position));
    }
    return absl::OkStatus();
  };
  return WritingTeam(blocks, staging).Run(copy.segments.size(), write, interrupt);
}

absl::Status ReadHostCopy(const HostCopy& copy, const Blocks& blocks, StagingPool* staging,
                          Interrupt interrupt) {
  std::vector<Chunk> chunks;
  for (const auto& segment : copy.segments)
    std::ranges::copy(segment.chunks, std::back_inserter(chunks));
  RETURN_IF_ERROR(ZeroAround(std::move(chunks), blocks));
  const auto read = [&](int, Packers& packers, std::uint64_t index) {
    const HostCopy::Segment& segment = copy.segments[index];
    return packers.Unpack(segment.chunks, segment.storage->allocation()->address());
  };
  return ReadingTeam(blocks, staging).Run(copy.segments.size(), read, interrupt);
}

}  // namespace gpumemd::server
