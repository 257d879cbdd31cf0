#include "server/tiers/cpu_packer.h"

#include <cstring>

#include "common/status.h"
#include "server/device/cpu/packing.h"
#include "server/transfer/staging_pipeline.h"

namespace gpumemd::server {
namespace {

static_assert(packing::kChunkBytes <= StagingPool::kSlotBytes);

class CpuPacker final : public Packer {
 public:
  // `pipeline` is null for host memory.
  CpuPacker(const Blocks& blocks, StagingPool* staging, std::unique_ptr<StagingPipeline> pipeline)
      : blocks_(blocks), staging_(staging), pipeline_(std::move(pipeline)) {}

  absl::Status Measure(Chunk& chunk) override {
    if (chunk.codec == packing::Codec::kRaw) return SetPackedSize(chunk, chunk.size);
    return WithPlain(chunk, [&](Bytes plain) {
      return SetPackedSize(chunk, packing::Measure(chunk.codec, plain));
    });
  }

  absl::Status Pack(Chunk& chunk, BlockAddress to) override {
    std::byte* packed = to.host();
    return WithPlain(chunk, [&](Bytes plain) -> absl::Status {
      const std::uint64_t room = chunk.packed_size != 0 ? chunk.packed_size : chunk.size;
      const bool raw = chunk.codec == packing::Codec::kRaw;
      RETURN_IF_ERROR(SetPackedSize(
          chunk, raw ? chunk.size : packing::Pack(chunk.codec, plain, {packed, room})));
      if (chunk.codec == packing::Codec::kRaw) {
        std::memcpy(packed, plain.data(), chunk.size);
        return absl::OkStatus();
      }
      check_.resize(chunk.size);
      RETURN_IF_ERROR(UnpackTo(check_.data(), chunk, packed));
      return std::memcmp(check_.data(), plain.data(), chunk.size) == 0 ? absl::OkStatus()
                                                                       : PackingMismatch();
    });
  }

  absl::Status Unpack(std::span<const Chunk> chunks, BlockAddress copy) override {
    for (const Chunk& chunk : chunks) RETURN_IF_ERROR(Unpack(chunk, copy.host() + chunk.position));
    return absl::OkStatus();
  }

  absl::Status Finish() override { return pipeline_ ? pipeline_->Drain() : absl::OkStatus(); }

 private:
  absl::Status Unpack(const Chunk& chunk, const std::byte* packed) {
    if (!pipeline_) return UnpackTo(PlainOf(blocks_, chunk).host(), chunk, packed);
    ASSIGN_OR_RETURN(const auto slot, staging_->Take(Uninterrupted));
    RETURN_IF_ERROR(UnpackTo(slot->data(), chunk, packed));
    return pipeline_->Send(*slot, PlainOf(blocks_, chunk), chunk.size);
  }

  absl::Status WithPlain(const Chunk& chunk, absl::FunctionRef<absl::Status(Bytes)> use) {
    if (!pipeline_) return use({PlainOf(blocks_, chunk).host(), chunk.size});
    ASSIGN_OR_RETURN(const auto slot, staging_->Take(Uninterrupted));
    RETURN_IF_ERROR(pipeline_->Fetch(PlainOf(blocks_, chunk), *slot, chunk.size));
    RETURN_IF_ERROR(pipeline_->Drain());
    return use({slot->data(), chunk.size});
  }

  const Blocks& blocks_;
  StagingPool* const staging_;
  const std::unique_ptr<StagingPipeline> pipeline_;
  std::vector<std::byte> check_;
};

}  // namespace

absl::Status UnpackTo(std::byte* plain, const Chunk& chunk, const std::byte* packed) {
  if (chunk.codec == packing::Codec::kRaw) {
    std::memcpy(plain, packed, chunk.size);
  } else if (!packing::Unpack(chunk.codec, {packed, chunk.packed_size}, {plain, chunk.size})) {
    return Error(Reason::kBadFile, "a packed chunk is malformed");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Packer>> MakeCpuPacker(const Blocks& blocks, Device& device,
                                                      StagingPool* staging) {
  std::unique_ptr<StagingPipeline> pipeline;
  if (!device.is_cpu()) {
    ASSIGN_OR_RETURN(pipeline, StagingPipeline::Open(device));
  }
  return std::make_unique<CpuPacker>(blocks, staging, std::move(pipeline));
}

}  // namespace gpumemd::server
