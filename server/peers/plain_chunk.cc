#include "server/peers/plain_chunk.h"

#include <cstring>

#include "common/status.h"
#include "server/device/cpu/patch.h"
#include "server/persistence/checksum.h"
#include "server/tiers/gpu_packer.h"
#include "server/tiers/scratch.h"

namespace gpumemd::server {
namespace {

// A stream of a chunk's GPU, with a staging slot. Not thread-safe.
class GpuJob {
 public:
  static absl::StatusOr<std::unique_ptr<GpuJob>> Begin(const PlainChunk& chunk, bool for_kernels) {
    std::unique_ptr<GpuJob> job(new GpuJob(chunk));
    // In this order, as an allocation waits for scratch memory.
    ASSIGN_OR_RETURN(job->slot_, chunk.staging->Take(Uninterrupted));
    if (for_kernels) {
      ASSIGN_OR_RETURN(job->scratch_, Scratch::Take(chunk.gpu, kLeastScratchBytes));
      if (!job->scratch_) return nullptr;
    }
    ASSIGN_OR_RETURN(job->stream_, chunk.gpu->device().CreateStream());
    return job;
  }
  // Null if the CPU must do it.
  static absl::StatusOr<std::unique_ptr<GpuJob>> BeginKernels(const PlainChunk& chunk) {
    if (!chunk.gpu || chunk.size < patch::kLeafBytes) return nullptr;
    return Begin(chunk, /*for_kernels=*/true);
  }
  GpuJob(const GpuJob&) = delete;
  GpuJob& operator=(const GpuJob&) = delete;
  ~GpuJob() { Finish().IgnoreError(); }

  BlockAddress slot() const { return slot_->address; }
  BlockAddress scratch() const { return scratch_->address(); }

  // These two queue work. Finish waits for it, and reports their failures.
  void Copy(BlockAddress to, BlockAddress from, std::uint64_t size) {
    if (size > 0 && status_.ok()) status_ = stream_->Copy(to, from, size);
    busy_ = true;
  }
  void Run(packing::Step step, BlockAddress earlier = {}) {
    const packing::Call<BlockAddress> call{.step = step,
                                           .plain = chunk_.address,
                                           .packed = scratch(),
                                           .size = static_cast<std::uint32_t>(chunk_.size),
                                           .earlier = earlier};
    if (status_.ok()) status_ = stream_->RunPacking(call);
    busy_ = true;
  }
  absl::Status Finish() { return std::exchange(busy_, false) ? Drain(*stream_, status_) : status_; }

 private:
  explicit GpuJob(const PlainChunk& chunk) : chunk_(chunk) {}

  const PlainChunk& chunk_;
  std::shared_ptr<StagingPool::Slot> slot_;
  std::unique_ptr<Scratch> scratch_;
  std::unique_ptr<Stream> stream_;
  absl::Status status_;
  bool busy_ = false;
};

// The chunk itself, or a copy of it.
absl::StatusOr<PlainChunk> OnHost(const PlainChunk& chunk) {
  if (!chunk.gpu) return chunk;
  PlainChunk copy = PlainChunk::Allocate(chunk.size);
  ASSIGN_OR_RETURN(const auto job, GpuJob::Begin(chunk, /*for_kernels=*/false));
  job->Copy(job->slot(), chunk.address, chunk.size);
  RETURN_IF_ERROR(job->Finish());
  std::memcpy(copy.address.host(), job->slot().host(), chunk.size);
  return copy;
}

}  // namespace

PlainChunk PlainChunk::Allocate(std::uint64_t size) {
  struct Heap {
    explicit Heap(std::uint64_t size) : bytes(new std::byte[size]), block({bytes.get(), size}) {}
    std::unique_ptr<std::byte[]> bytes;
    BorrowedBlock block;
  };
  const auto heap = std::make_shared<Heap>(size);
  return {.address = {&heap->block}, .size = size, .owner = heap};
}

absl::StatusOr<ChunkHash> PlainChunk::Hash() const {
  const std::uint64_t leaves = size / patch::kLeafBytes;
  const std::uint64_t hash_bytes = leaves * sizeof(std::uint64_t);
  const std::uint64_t tail = size % patch::kLeafBytes;
  ASSIGN_OR_RETURN(const auto job, GpuJob::BeginKernels(*this));
  if (job) {
    job->Run(packing::Step::kHashLeaves);
    job->Copy(job->slot(), job->scratch(), hash_bytes);
    job->Copy(job->slot() + hash_bytes, address + (size - tail), tail);
    RETURN_IF_ERROR(job->Finish());
    return WideChecksum({job->slot().host(), hash_bytes + tail});
  }
  ASSIGN_OR_RETURN(const PlainChunk host, OnHost(*this));
  std::vector<std::byte> summary(hash_bytes);
  for (std::uint64_t leaf = 0; leaf < leaves; ++leaf) {
    const std::uint64_t hash =
        LeafChecksum(host.bytes().subspan(leaf * patch::kLeafBytes, patch::kLeafBytes));
    std::memcpy(&summary[leaf * sizeof hash], &hash, sizeof hash);
  }
  summary.insert(summary.end(), host.address.host() + size - tail, host.address.host() + size);
  return WideChecksum(summary);
}

absl::Status PlainChunk::CopyFrom(const PlainChunk& other) const {
  const bool on_one_gpu = gpu && gpu == other.gpu;
  ASSIGN_OR_RETURN(const PlainChunk from, on_one_gpu ? other : OnHost(other));
  if (!gpu) {
    std::memcpy(address.host(), from.address.host(), size);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const auto job, GpuJob::Begin(*this, /*for_kernels=*/false));
  if (!on_one_gpu) std::memcpy(job->slot().host(), from.address.host(), size);
  job->Copy(address, on_one_gpu ? from.address : job->slot(), size);
  return job->Finish();
}

absl::StatusOr<std::optional<std::string>> PlainChunk::PatchFrom(const PlainChunk& earlier,
                                                                 std::size_t limit) const {
  using packing::Step;
  std::unique_ptr<GpuJob> job;
  if (gpu == earlier.gpu) {
    ASSIGN_OR_RETURN(job, GpuJob::BeginKernels(*this));
  }
  if (!job) {
    ASSIGN_OR_RETURN(const PlainChunk before, OnHost(earlier));
    ASSIGN_OR_RETURN(const PlainChunk now, OnHost(*this));
    return patch::Make(before.bytes(), now.bytes(), limit);
  }
  const auto tiles = static_cast<std::uint32_t>(size / patch::kTileBytes);
  const std::uint64_t headers = std::uint64_t{4} * tiles;
  const std::uint64_t tail = size % patch::kTileBytes;
  job->Run(Step::kCountChanges, earlier.address);
  job->Copy(job->slot(), job->scratch(), headers);
  RETURN_IF_ERROR(job->Finish());
  const std::uint64_t bodies =
      patch::FinishHeaders(reinterpret_cast<std::uint32_t*>(job->slot().host()), tiles);
  if (headers + bodies + tail > std::min<std::uint64_t>(limit, StagingPool::kSlotBytes))
    return std::nullopt;
  job->Copy(job->scratch(), job->slot(), headers);
  job->Run(Step::kWritePatch, earlier.address);
  job->Copy(job->slot() + headers, job->scratch() + headers, bodies);
  job->Copy(job->slot() + headers + bodies, address + (size - tail), tail);
  RETURN_IF_ERROR(job->Finish());
  return std::string(reinterpret_cast<const char*>(job->slot().host()), headers + bodies + tail);
}

absl::Status PlainChunk::Apply(Bytes patch) const {
  std::unique_ptr<GpuJob> job;
  if (patch.size() <= StagingPool::kSlotBytes) {
    ASSIGN_OR_RETURN(job, GpuJob::BeginKernels(*this));
  }
  if (!job) {
    ASSIGN_OR_RETURN(const PlainChunk host, OnHost(*this));
    patch::Apply(patch, host.bytes());
    return gpu ? CopyFrom(host) : absl::OkStatus();
  }
  const std::uint64_t tail = size % patch::kTileBytes;
  std::memcpy(job->slot().host(), patch.data(), patch.size());
  job->Copy(job->scratch(), job->slot(), patch.size() - tail);
  job->Run(packing::Step::kApplyPatch);
  job->Copy(address + (size - tail), job->slot() + (patch.size() - tail), tail);
  return job->Finish();
}

}  // namespace gpumemd::server
