#include "server/tiers/packer.h"

#include <algorithm>
#include <map>

#include "common/status.h"
#include "server/sync/parallel.h"
#include "server/tiers/cpu_packer.h"
#include "server/tiers/gpu_packer.h"

namespace gpumemd::server {

absl::StatusOr<Packer*> Packers::For(const Chunk& chunk) {
  const std::shared_ptr<BlockPool>& pool = blocks_[chunk.block]->arena()->pool();
  for (const auto& [its_pool, packer] : packers_) {
    if (its_pool == pool.get()) return packer.get();
  }
  std::unique_ptr<Packer> packer;
  if (scratch_bytes_ > 0 && pool->device().has_packing_kernels()) {
    ASSIGN_OR_RETURN(packer, MakeGpuPacker(blocks_, pool, *staging_, scratch_bytes_));
  }
  if (!packer) {
    ASSIGN_OR_RETURN(packer, MakeCpuPacker(blocks_, pool->device(), staging_));
  }
  return packers_.emplace_back(pool.get(), std::move(packer)).second.get();
}

absl::Status Packers::Unpack(std::span<const Chunk> chunks, BlockAddress copy) {
  while (!chunks.empty()) {
    const auto in_other_block = [&](const Chunk& chunk) { return chunk.block != chunks[0].block; };
    const std::size_t count = std::ranges::find_if(chunks, in_other_block) - chunks.begin();
    ASSIGN_OR_RETURN(Packer * packer, For(chunks[0]));
    RETURN_IF_ERROR(packer->Unpack(chunks.first(count), copy));
    chunks = chunks.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status Packers::Finish() {
  absl::Status status;
  for (const auto& [pool, packer] : packers_) status.Update(packer->Finish());
  return status;
}

absl::Status PackingTeam::Run(std::uint64_t count,
                              absl::FunctionRef<absl::Status(int, Packers&, std::uint64_t)> step,
                              Interrupt interrupt) const {
  std::vector<Packers> packers;
  packers.reserve(threads);
  for (int i = 0; i < threads; ++i) packers.emplace_back(blocks, staging, scratch_bytes);
  const auto run = [&](int thread, std::uint64_t index, Interrupt) {
    return step(thread, packers[thread], index);
  };
  absl::Status status = InParallel(threads, count, run, interrupt);
  for (Packers& own : packers) status.Update(own.Finish());
  return status;
}

absl::Status ZeroAround(std::vector<Chunk> chunks, const Blocks& blocks) {
  for (std::uint64_t block = 0; block < blocks.size(); ++block) {
    chunks.push_back({.block = block, .offset = blocks[block]->block().size()});
  }
  std::ranges::sort(chunks, {},
                    [](const Chunk& chunk) { return std::pair(chunk.block, chunk.offset); });
  std::map<Device*, std::unique_ptr<Stream>> streams;
  const auto queue = [&]() -> absl::Status {
    std::uint64_t end = 0;
    for (const Chunk& chunk : chunks) {
      if (end < chunk.offset) {
        Device& device = blocks[chunk.block]->arena()->pool()->device();
        if (!streams.contains(&device)) {
          ASSIGN_OR_RETURN(auto stream, device.CreateStream());
          streams[&device] = std::move(stream);
        }
        const BlockAddress gap{&blocks[chunk.block]->block(), end};
        RETURN_IF_ERROR(streams[&device]->Memset(gap, chunk.offset - end, 0, 1));
      }
      end = chunk.size == 0 ? 0 : chunk.offset + chunk.size;
    }
    return absl::OkStatus();
  };
  absl::Status status = queue();
  for (const auto& [device, stream] : streams) status = Drain(*stream, status);
  return status;
}

absl::Status SetPackedSize(Chunk& chunk, std::uint64_t size) {
  size = std::min(size, chunk.size);
  if (chunk.packed_size != 0 && chunk.packed_size != size) return PackingMismatch();
  chunk.packed_size = size;
  if (size == chunk.size) chunk.codec = packing::Codec::kRaw;
  return absl::OkStatus();
}

absl::Status PackingMismatch() {
  return Error(Reason::kDeviceError,
               "its packed copy differs from its memory, which a process may be writing to");
}

}  // namespace gpumemd::server
