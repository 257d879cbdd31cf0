#include "server/tiers/gpu_packer.h"

#include <deque>

#include "common/status.h"
#include "server/tiers/scratch.h"

namespace gpumemd::server {
namespace {

using packing::Codec;
using packing::Step;

class GpuPacker final : public Packer {
 public:
  GpuPacker(const Blocks& blocks, std::unique_ptr<Scratch> scratch, StagingPool& staging,
            std::unique_ptr<Stream> stream, std::unique_ptr<Stream> copies)
      : blocks_(blocks),
        scratch_(std::move(scratch)),
        staging_(staging),
        stream_(std::move(stream)),
        copies_(std::move(copies)) {}
  GpuPacker(const GpuPacker&) = delete;
  GpuPacker& operator=(const GpuPacker&) = delete;
  ~GpuPacker() override { Drain(*stream_, Drain(*copies_)).IgnoreError(); }

  absl::Status Measure(Chunk& chunk) override {
    if (chunk.codec == Codec::kRaw || SectionsOf(chunk).tiles == 0)
      return SetPackedSize(chunk, chunk.size);
    const packing::Sections sections = SectionsOf(chunk);
    RETURN_IF_ERROR(Run(Step::kMeasure, chunk, PlainOf(blocks_, chunk), scratch_->address()));
    ASSIGN_OR_RETURN(const auto headers, Fetch(scratch_->address() + sections.headers,
                                               sections.tail - sections.headers));
    return SetPackedSize(
        chunk, packing::FinishHeaders(sections, reinterpret_cast<std::uint32_t*>(headers->data())));
  }

  // It waits for nothing, as the driver answers no call while it pins memory for another thread.
  absl::Status Pack(Chunk& chunk, BlockAddress packed) override {
    if (!std::exchange(has_verdict_, true)) {
      RETURN_IF_ERROR(stream_->Memset(verdict(), sizeof(std::uint32_t), 0, 1));
    }
    const BlockAddress plain = PlainOf(blocks_, chunk);
    const BlockAddress again = scratch_->address() + packing::kChunkBytes;
    // The check brings the host's bytes back, as a wake would, in the bus's idle direction.
    if (chunk.codec == Codec::kRaw) {
      RETURN_IF_ERROR(stream_->Copy(packed, plain, chunk.size));
      RETURN_IF_ERROR(stream_->Copy(again, packed, chunk.size));
    } else {
      for (const Step step : {Step::kMeasure, Step::kFinish, Step::kPack}) {
        RETURN_IF_ERROR(Run(step, chunk, plain, scratch_->address()));
      }
      RETURN_IF_ERROR(stream_->Copy(packed, scratch_->address(), chunk.packed_size));
      RETURN_IF_ERROR(stream_->Copy(scratch_->address(), packed, chunk.packed_size));
      RETURN_IF_ERROR(Run(Step::kUnpack, chunk, again, scratch_->address()));
    }
    return stream_->RunPacking({.step = Step::kCompare,
                                .plain = plain,
                                .packed = again,
                                .size = static_cast<std::uint32_t>(chunk.size),
                                .flag = verdict()});
  }

  // One stream does nothing but copy, as the bus is slower for several at once. It idles between
  // two copies, so neighbouring chunks share one.
  absl::Status Unpack(std::span<const Chunk> chunks, BlockAddress copy) override {
    while (!chunks.empty()) {
      const std::span<const Chunk> batch = FirstBatch(chunks);
      const Chunk& first = batch.front();
      const BlockAddress from = copy + first.position;
      RETURN_IF_ERROR(first.codec == Codec::kRaw ? copies_->Copy(PlainOf(blocks_, first), from,
                                                                 Extent(first, batch.back()))
                                                 : Send(batch, from));
      chunks = chunks.subspan(batch.size());
    }
    return absl::OkStatus();
  }

  absl::Status Finish() override {
    const absl::Status status = batches_.empty() ? absl::OkStatus() : Launch(batches_.back());
    batches_.clear();
    RETURN_IF_ERROR(Drain(*stream_, Drain(*copies_, status)));
    if (!std::exchange(has_verdict_, false)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const auto differs, Fetch(verdict(), sizeof(std::uint32_t)));
    return differs->data()[0] == std::byte{0} ? absl::OkStatus() : PackingMismatch();
  }

 private:
  // Packed chunks that take one part of the scratch memory.
  struct Batch {
    std::span<const Chunk> chunks;
    BlockAddress buffer;
    std::shared_ptr<Event> copied;
    std::shared_ptr<Event> unpacked = nullptr;
  };

  static std::uint64_t Extent(const Chunk& first, const Chunk& last) {
    return last.position + last.packed_size - first.position;
  }

  static packing::Sections SectionsOf(const Chunk& chunk) {
    return {packing::FormatOf(chunk.codec), static_cast<std::uint32_t>(chunk.size)};
  }

  absl::Status Run(Step step, const Chunk& chunk, BlockAddress plain, BlockAddress packed) {
    return stream_->RunPacking({step, packing::FormatOf(chunk.codec), SectionsOf(chunk), plain,
                                packed, static_cast<std::uint32_t>(chunk.packed_size)});
  }

  BlockAddress verdict() const { return scratch_->address() + (2 * packing::kChunkBytes); }

  // Copies a range to a staging slot after all queued work, and waits for it.
  absl::StatusOr<std::shared_ptr<StagingPool::Slot>> Fetch(BlockAddress from, std::uint64_t size) {
    ASSIGN_OR_RETURN(auto slot, staging_.Take(Uninterrupted));
    RETURN_IF_ERROR(Drain(*stream_, stream_->Copy(slot->address, from, size)));
    return slot;
  }

  // The scratch memory has three parts: one being filled, one whose copy is queued, and one being
  // unpacked.
  std::uint64_t BufferBytes() const {
    return std::max<std::uint64_t>(scratch_->size() / 3 / kMiB * kMiB, packing::kChunkBytes);
  }

  std::span<const Chunk> FirstBatch(std::span<const Chunk> chunks) const {
    const auto joins = [&](const Chunk& before, const Chunk& next) {
      if (chunks[0].codec != Codec::kRaw) {
        return next.codec != Codec::kRaw && Extent(chunks[0], next) <= BufferBytes();
      }
      return next.codec == Codec::kRaw && next.offset == before.offset + before.size &&
             next.position == before.position + before.size;
    };
    std::size_t count = 1;
    while (count < chunks.size() && joins(chunks[count - 1], chunks[count])) ++count;
    return chunks.first(count);
  }

  // Queues a batch's copy behind that of the one before, and then has that one unpacked.
  absl::Status Send(std::span<const Chunk> chunks, BlockAddress from) {
    BlockAddress buffer = scratch_->address() + (batches_.size() * BufferBytes());
    if (batches_.size() == scratch_->size() / BufferBytes()) {
      RETURN_IF_ERROR(Await(*batches_.front().unpacked));
      buffer = batches_.front().buffer;
      batches_.pop_front();
    }
    RETURN_IF_ERROR(copies_->Copy(buffer, from, Extent(chunks.front(), chunks.back())));
    ASSIGN_OR_RETURN(auto copied, copies_->Record());
    if (!batches_.empty()) RETURN_IF_ERROR(Launch(batches_.back()));
    batches_.push_back({chunks, buffer, std::move(copied)});
    return absl::OkStatus();
  }

  absl::Status Launch(Batch& batch) {
    RETURN_IF_ERROR(Await(*batch.copied));
    for (const Chunk& chunk : batch.chunks) {
      RETURN_IF_ERROR(Run(Step::kUnpack, chunk, PlainOf(blocks_, chunk),
                          batch.buffer + (chunk.position - batch.chunks.front().position)));
    }
    ASSIGN_OR_RETURN(batch.unpacked, stream_->Record());
    return absl::OkStatus();
  }

  const Blocks& blocks_;
  const std::unique_ptr<Scratch> scratch_;
  StagingPool& staging_;
  const std::unique_ptr<Stream> stream_;
  const std::unique_ptr<Stream> copies_;  // For Unpack.
  std::deque<Batch> batches_;             // All but the last have been launched.
  bool has_verdict_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Packer>> MakeGpuPacker(const Blocks& blocks,
                                                      const std::shared_ptr<BlockPool>& pool,
                                                      StagingPool& staging,
                                                      std::uint64_t scratch_bytes) {
  ASSIGN_OR_RETURN(auto scratch, Scratch::Take(pool, scratch_bytes));
  if (!scratch) return nullptr;
  ASSIGN_OR_RETURN(auto stream, pool->device().CreateStream());
  ASSIGN_OR_RETURN(auto copies, pool->device().CreateStream());
  return std::make_unique<GpuPacker>(blocks, std::move(scratch), staging, std::move(stream),
                                     std::move(copies));
}

}  // namespace gpumemd::server
