#include "server/catalogue/footprint.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

namespace gpumemd::server {

Footprint Footprint::Of(const std::vector<View>& views, const std::vector<bool>& movable) {
  absl::flat_hash_set<const server::Storage*> moving;
  for (std::size_t i = 0; i < views.size(); ++i) {
    if (movable[i]) moving.insert(views[i].storage().get());
  }
  Footprint footprint;
  absl::flat_hash_map<std::pair<const server::Block*, bool>, std::size_t> blocks;
  absl::flat_hash_map<const server::Storage*, std::size_t> storages;
  for (const View& view : views) {
    const server::Storage& storage = *view.storage();
    const auto [index, is_new] = storages.emplace(&storage, storages.size());
    footprint.buffers.push_back({index->second, view.offset(), view.size()});
    if (!is_new) continue;
    Storage& entry = footprint.storages.emplace_back(Storage{storage.pool()});
    const Allocation* allocation = storage.allocation().get();
    if (allocation == nullptr) continue;
    const auto [block, is_new_block] =
        blocks.emplace(std::pair(&allocation->block(), moving.contains(&storage)), blocks.size());
    if (is_new_block) footprint.blocks.push_back({storage.pool(), allocation->block().size()});
    entry = {storage.pool(), block->second, allocation->offset(), storage.size()};
  }
  return footprint;
}

std::vector<View> Footprint::Place(const std::vector<std::shared_ptr<Allocation>>& memory,
                                   const std::string& tenant) const {
  std::vector<View> whole;
  for (const Storage& storage : storages) {
    auto range = storage.size > 0 ? memory[storage.block]->AdoptRange(storage.offset, storage.size)
                                  : nullptr;
    auto arena = range ? range->arena() : std::make_shared<Arena>(storage.pool, Account{tenant});
    whole.emplace_back(server::Storage::Adopt(std::move(arena), std::move(range), storage.size,
                                              /*staging=*/false));
  }
  std::vector<View> views;
  views.reserve(buffers.size());
  for (const Buffer& buffer : buffers) {
    views.push_back(*whole[buffer.storage].Slice(buffer.offset, buffer.size, "a buffer"));
  }
  return views;
}

std::vector<std::shared_ptr<Allocation>> Footprint::BlocksOf(const std::vector<View>& views) const {
  std::vector<std::shared_ptr<Allocation>> memory(blocks.size());
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const Storage& storage = storages[buffers[i].storage];
    if (storage.size > 0) memory[storage.block] = views[i].storage()->allocation();
  }
  return memory;
}

std::uint64_t Footprint::BytesIn(const BlockPool& pool) const {
  std::uint64_t bytes = 0;
  for (const Block& block : blocks) bytes += block.pool.get() == &pool ? block.size : 0;
  return bytes;
}

bool Footprint::on_gpu() const {
  return std::ranges::any_of(blocks,
                             [](const Block& block) { return !block.pool->device().is_cpu(); });
}

}  // namespace gpumemd::server
