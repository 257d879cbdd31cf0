// Published storage never changes, so it is copied while readers go on, and only the change-over
// is exclusive. It moves block by block, each storage keeping its offset, so that a worker can map
// the result at the addresses that it had before.

#include "server/operations/move.h"

#include <algorithm>
#include <cstring>

#include "common/status.h"
#include "server/sync/parallel.h"
#include "server/transfer/copy_and_memset.h"
#include "server/transfer/staging_pipeline.h"

namespace gpumemd::server {
namespace {

// Enough to fill the bus through staging slots.
constexpr int kWorkers = 8;
constexpr std::uint64_t kPieceBytes = 64 * kMiB;

// The bundle's storages in one block, and what takes their place.
struct BlockMove {
  std::shared_ptr<BlockPool> destination;
  std::vector<std::shared_ptr<Storage>> storages = {};
  std::uint64_t size = 0;
  std::shared_ptr<Storage> successor = nullptr;
};

std::uint64_t OffsetInBlock(const Storage& storage) {
  return storage.allocation() ? storage.allocation()->offset() : 0;
}

// Without a `target`, each buffer goes home. Those that hold only files stay where they are.
std::vector<BlockMove> PlanBlockMoves(const Bundle& bundle,
                                      const std::shared_ptr<BlockPool>& target) {
  std::vector<BlockMove> block_moves;
  absl::flat_hash_map<const void*, std::size_t> by_block;
  const std::vector<bool> movable = bundle.MovableBuffers(bundle.buffers.size());
  StorageSet seen;
  for (std::size_t i = 0; i < bundle.buffers.size(); ++i) {
    if (!movable[i]) continue;
    const std::shared_ptr<Storage>& storage = bundle.buffers[i].storage();
    const std::shared_ptr<BlockPool>& pool = target ? target : bundle.homes[i];
    if (&pool->device() == &storage->device() || !seen.insert(storage.get()).second) continue;
    const void* block = storage.get();  // Empty storage has none.
    if (storage->allocation()) block = &storage->allocation()->block();
    const auto [entry, is_new] = by_block.emplace(block, block_moves.size());
    if (is_new) block_moves.push_back({pool});
    BlockMove& block_move = block_moves[entry->second];
    block_move.storages.push_back(storage);
    block_move.size = std::max(block_move.size, OffsetInBlock(*storage) + storage->size());
  }
  return block_moves;
}

absl::Status ExpectMovable(Engine& engine, const BundleTable::Key& key,
                           const std::vector<BlockMove>& block_moves) {
  StorageSet moving;
  for (const BlockMove& block_move : block_moves) {
    for (const auto& storage : block_move.storages) moving.insert(storage.get());
  }
  for (const auto& holder : engine.Holders(key.tenant)) {
    if (const auto info = holder->Describe(moving); info && !info->mapped_bytes.empty()) {
      return Error(Reason::kBusy, "{} cannot move while lease {} ({}) has it mapped",
                   Quote(key.name), info->id, Quote(info->label));
    }
  }
  const auto is_moving = [&moving](const Storage* storage) { return moving.contains(storage); };
  for (const auto& other : engine.bundles().List(key.tenant)) {
    if (other->info.name != key.name && std::ranges::any_of(other->storages, is_moving)) {
      return Error(Reason::kBusy, "{} cannot move, as it shares storage with {}", Quote(key.name),
                   Quote(other->info.name));
    }
  }
  return absl::OkStatus();
}

// Fills a part of a block's successor in host memory from its GPU.
absl::Status FetchPart(const BlockMove& block_move, StagingPool& staging, std::uint64_t offset,
                       MutableBytes part) {
  ASSIGN_OR_RETURN(const auto pipeline,
                   StagingPipeline::Open(block_move.storages.front()->device()));
  for (const auto& storage : block_move.storages) {
    const std::uint64_t end =
        std::min(OffsetInBlock(*storage) + storage->size(), offset + part.size());
    for (std::uint64_t at = std::max(OffsetInBlock(*storage), offset); at < end;
         at += StagingPool::kSlotBytes) {
      const std::uint64_t size = std::min(StagingPool::kSlotBytes, end - at);
      ASSIGN_OR_RETURN(const auto slot, staging.Take(Uninterrupted));
      RETURN_IF_ERROR(pipeline->Fetch({&storage->allocation()->block(), at}, *slot, size));
      RETURN_IF_ERROR(pipeline->Drain());
      std::memcpy(&part[at - offset], slot->data(), size);
    }
  }
  return absl::OkStatus();
}

// Copies while the kernel is still clearing the rest of the memory, which takes as long.
absl::Status DeliverToHost(Caller& caller, BlockMove& block_move) {
  Engine& engine = caller.engine();
  const Filler fill = [&](std::uint64_t offset, MutableBytes part) -> absl::Status {
    RETURN_IF_ERROR(caller.interrupt()());
    return FetchPart(block_move, *engine.staging(), offset, part);
  };
  const auto arena =
      std::make_shared<Arena>(block_move.destination, caller.lease().objects().account());
  const auto attempt = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(auto block, arena->AllocateBlock(block_move.size, caller.interrupt(), fill));
    block_move.successor =
        Storage::Adopt(arena, std::move(block), block_move.size, /*staging=*/false);
    for (const auto& storage : block_move.storages) caller.Count(Transfer::kMove, storage->size());
    return absl::OkStatus();
  };
  return engine.evictor().MakeRoom({arena->tenant()}, {block_move.destination, block_move.size},
                                   attempt, caller.interrupt());
}

// Makes the successors, and fills and seals them.
absl::Status Deliver(Caller& caller, std::vector<BlockMove>& block_moves) {
  std::vector<std::pair<View, View>> pieces;  // To and from.
  for (BlockMove& block_move : block_moves) {
    const BlockPool& pool = *block_move.destination;
    if (block_move.size > 0 && pool.device().is_cpu() &&
        !block_move.storages.front()->device().is_cpu()) {
      RETURN_IF_ERROR(DeliverToHost(caller, block_move));
      continue;
    }
    ASSIGN_OR_RETURN(const View block,
                     caller.NewStorage(block_move.size, pool.device().info().id,
                                       {.pinned = pool.pinned(), .dedicated = true}));
    block_move.successor = block.storage();
    RETURN_IF_ERROR(block_move.successor->Seal());
    RETURN_IF_ERROR(Await(block_move.successor->zeroed(), caller.interrupt()));
    for (const auto& storage : block_move.storages) {
      for (std::uint64_t offset = 0; offset < storage->size(); offset += kPieceBytes) {
        const std::uint64_t size = std::min(kPieceBytes, storage->size() - offset);
        ASSIGN_OR_RETURN(View to, block.Slice(OffsetInBlock(*storage) + offset, size, "move"));
        ASSIGN_OR_RETURN(View from, View(storage).Slice(offset, size, "move"));
        pieces.emplace_back(std::move(to), std::move(from));
      }
    }
  }

  Engine& engine = caller.engine();
  std::array<std::unique_ptr<Timeline>, kWorkers> timelines;
  const auto copy = [&](int worker, std::uint64_t index, Interrupt stop) -> absl::Status {
    const auto& [to, from] = pieces[index];
    Device& device = CopyDevice(to, from);
    std::unique_ptr<Timeline>& timeline = timelines.at(worker);
    if (!timeline)
      timeline = std::make_unique<Timeline>(device, engine.executor(), caller.lease().budget());
    ASSIGN_OR_RETURN(const Fence done,
                     timeline->Submit(device, CopyOperation(to, from, device, engine.staging())));
    caller.Count(Transfer::kMove, from.size());
    return Await(done, stop);
  };
  return InParallel(kWorkers, pieces.size(), copy, caller.interrupt());
}

// Keeps the storages from being exported or published while the result lives. It takes all or none,
// as those calls anchor storages in any order.
absl::StatusOr<std::vector<std::shared_ptr<void>>> BeginMoves(
    const std::vector<BlockMove>& block_moves, Interrupt interrupt) {
  std::vector<std::shared_ptr<void>> moves;
  RETURN_IF_ERROR(PollUntil(interrupt, [&] {
    for (const BlockMove& block_move : block_moves) {
      for (const auto& storage : block_move.storages) {
        if (moves.emplace_back(storage->BeginMove())) continue;
        moves.clear();
        return false;
      }
    }
    return true;
  }));
  return moves;
}

absl::StatusOr<BundleInfo> ChangeOver(Caller& caller, const BundleTable::Key& key,
                                      const Bundle& bundle,
                                      const std::vector<BlockMove>& block_moves) {
  // Each storage keeps its size and its place in the block, and so the bundle its chunks and
  // digest.
  absl::flat_hash_map<Storage*, std::shared_ptr<Storage>> successors;
  for (const BlockMove& block_move : block_moves) {
    const std::shared_ptr<Allocation>& block = block_move.successor->allocation();
    for (const auto& storage : block_move.storages) {
      successors[storage.get()] =
          block ? Storage::Adopt(block->arena(),
                                 block->AdoptRange(OffsetInBlock(*storage), storage->size()),
                                 storage->size(), /*staging=*/false)
                : block_move.successor;
    }
  }
  std::vector<View> buffers = bundle.buffers;
  for (View& buffer : buffers) {
    const auto found = successors.find(buffer.storage().get());
    if (found == successors.end()) continue;
    ASSIGN_OR_RETURN(buffer, View(found->second).Slice(buffer.offset(), buffer.size(), "move"));
  }

  Engine& engine = caller.engine();
  ASSIGN_OR_RETURN(const auto moves, BeginMoves(block_moves, caller.interrupt()));
  RETURN_IF_ERROR(ExpectMovable(engine, key, block_moves));
  const auto change_over = [&](Bundle& current) {
    current.SetBuffers(buffers);
    // What is in host memory has no tier between that and the disk.
    if (!current.footprint->on_gpu()) current.host = nullptr;
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const auto moved,
                   engine.bundles().Update(key, bundle.info.version, change_over));
  for (const auto& [storage, successor] : successors) storage->MoveTo(successor);
  return moved->CurrentInfo();
}

}  // namespace

absl::StatusOr<BundleInfo> Move(Caller& caller, const WakeParams& params, std::string_view device,
                                std::optional<std::uint64_t> expected_version) {
  Engine& engine = caller.engine();
  const BundleTable::Key key = caller.KeyOf(params.name);
  std::shared_ptr<BlockPool> target;
  if (!device.empty()) {
    ASSIGN_OR_RETURN(target, engine.pools().FindPool(device, /*pinned=*/false));
  }
  if (expected_version) RETURN_IF_ERROR(engine.bundles().Get(key, expected_version));
  // It may have to be loaded, which needs the lock on the name.
  ASSIGN_OR_RETURN(Resident resident, MakeResident(caller, params));
  resident.bundle.reset();
  ASSIGN_OR_RETURN(const auto name_lock, engine.bundles().LockName(key, caller.interrupt()));
  ASSIGN_OR_RETURN(resident, engine.waker().Wake({key.tenant}, key.name, Waker::Mode::kAtOnce,
                                                 caller.interrupt()));
  resident.bundle.reset();
  ASSIGN_OR_RETURN(auto bundle, engine.bundles().Get(key, expected_version));
  if (!bundle->resident())
    return Error(Reason::kVersionMismatch, "{} was replaced", Quote(key.name));
  std::vector<BlockMove> block_moves = PlanBlockMoves(*bundle, target);
  if (block_moves.empty()) return bundle->CurrentInfo();
  RETURN_IF_ERROR(ExpectMovable(engine, key, block_moves));
  RETURN_IF_ERROR(Deliver(caller, block_moves));
  RETURN_IF_ERROR(caller.interrupt()());
  ASSIGN_OR_RETURN(BundleInfo info, ChangeOver(caller, key, *bundle, block_moves));
  for (const auto& lease : engine.leases().List()) {
    if (lease->options().tenant == key.tenant) lease->objects().FollowMoves();
  }

  // Whoever asked for the room may want it as soon as they hear back.
  absl::flat_hash_set<std::shared_ptr<BlockPool>> vacated;
  for (const BlockMove& block_move : block_moves)
    vacated.insert(block_move.storages.front()->pool());
  block_moves.clear();
  bundle.reset();
  for (const auto& pool : vacated) pool->Reclaim(caller.interrupt()).IgnoreError();
  return info;
}

}  // namespace gpumemd::server
