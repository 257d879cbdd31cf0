#include "server/tiers/host_tier.h"

#include <algorithm>

#include "common/status.h"
#include "server/sync/parallel.h"
#include "server/tiers/chunks.h"
#include "server/tiers/gpu_packer.h"

namespace gpumemd::server {
namespace {

// Writing is bound by the kernel, which must find and clear each page.
constexpr int kHostWriters = 14;
// While one unpacks or waits, the others keep the bus busy.
constexpr int kHostReaders = 4;
constexpr std::uint64_t kReaderScratchBytes = 4 * packing::kChunkBytes;
// Each segment takes a descriptor, in the keeper too.
constexpr std::uint64_t kSegmentBytes = 64 * kMiB;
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

// Calls `step` for each index, on threads that each have their own packers.
absl::Status WithPackers(int threads, std::uint64_t count, const Blocks& blocks,
                         StagingPool* staging, std::uint64_t scratch_bytes,
                         absl::FunctionRef<absl::Status(Packers&, std::uint64_t)> step,
                         Interrupt interrupt) {
  std::vector<Packers> packers;
  packers.reserve(threads);
  for (int i = 0; i < threads; ++i) packers.emplace_back(blocks, staging, scratch_bytes);
  const auto run = [&](int thread, std::uint64_t index, Interrupt) {
    return step(packers[thread], index);
  };
  return InParallel(threads, count, run, interrupt);
}

}  // namespace

absl::StatusOr<HostCopy> PlanHostCopy(const Bundle& bundle, StagingPool* staging,
                                      Interrupt interrupt) {
  std::vector<Chunk> chunks = PlanChunks(bundle);
  const Blocks blocks = bundle.footprint->BlocksOf(bundle.buffers);
  const auto measure = [&](Packers& packers, std::uint64_t index) -> absl::Status {
    ASSIGN_OR_RETURN(Packer * packer, packers.For(chunks[index]));
    return packer->Measure(chunks[index]);
  };
  RETURN_IF_ERROR(WithPackers(kHostWriters, chunks.size(), blocks, staging, kLeastScratchBytes,
                              measure, interrupt));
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
  const auto write = [&](Packers& packers, std::uint64_t index) -> absl::Status {
    HostCopy::Segment& segment = copy.segments[index];
    ASSIGN_OR_RETURN(segment.storage, allocate(BytesOf(segment)));
    for (Chunk& chunk : segment.chunks) {
      ASSIGN_OR_RETURN(Packer * packer, packers.For(chunk));
      RETURN_IF_ERROR(packer->Pack(chunk, segment.storage->allocation()->data() + chunk.position));
    }
    return absl::OkStatus();
  };
  return WithPackers(kHostWriters, copy.segments.size(), blocks, staging, kLeastScratchBytes, write,
                     interrupt);
}

absl::Status ReadHostCopy(const HostCopy& copy, const Blocks& blocks, StagingPool* staging,
                          Interrupt interrupt) {
  std::vector<Chunk> chunks;
  for (const auto& segment : copy.segments)
    std::ranges::copy(segment.chunks, std::back_inserter(chunks));
  RETURN_IF_ERROR(ZeroAround(std::move(chunks), blocks));
  const auto read = [&](Packers& packers, std::uint64_t index) {
    const HostCopy::Segment& segment = copy.segments[index];
    return packers.Unpack(segment.chunks, segment.storage->allocation()->data());
  };
  // A GPU without room for scratch memory leaves the work to the CPU, which needs more threads.
  const auto is_tight = [](const auto& block) {
    const auto shortfall =
        block->arena()->pool()->ShortfallFor(kHostReaders * kReaderScratchBytes, {});
    return !block->block().on_host() && shortfall.ok() && shortfall->of_pool > 0;
  };
  const bool tight = !blocks.empty() && is_tight(blocks.front());
  return WithPackers(tight ? kHostWriters : kHostReaders, copy.segments.size(), blocks, staging,
                     tight ? kLeastScratchBytes : kReaderScratchBytes, read, interrupt);
}

}  // namespace gpumemd::server
