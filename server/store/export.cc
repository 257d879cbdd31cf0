#include "server/store/export.h"

#include "absl/container/flat_hash_map.h"
#include "common/status.h"

namespace gpumemd::server {

absl::StatusOr<Ticket> Export::Create(std::span<const View> views, bool writable,
                                      std::shared_ptr<Holder> holder, std::uint64_t limit) {
  if (!holder->exports().Add(limit)) return LimitReached("lease", limit, "tickets and mappings");
  std::shared_ptr<Export> result(new Export(writable, std::move(holder)));
  absl::flat_hash_map<const Block*, std::size_t> indices;
  for (const View& view : views) {
    Range& range = result->ranges_.emplace_back();
    if (writable) RETURN_IF_ERROR(view.WritableSlice(0, {}, "a writable mapping"));
    if (view.size() == 0) continue;
    if (const DeviceInfo& info = view.device().info(); !info.is_cpu() && !info.vmm_export) {
      return Error(Reason::kUnsupported, "the driver cannot export the memory of {}", info.id);
    }
    result->holder_->Add(Holder::By::kMapping, *result->storages_.emplace_back(view.storage()));
    if (writable) {
      ASSIGN_OR_RETURN(result->writers_.emplace_back(), view.storage()->OpenWriter());
    }
    const Block& block = view.storage()->allocation()->block();
    const auto [entry, is_new] = indices.emplace(&block, indices.size());
    if (is_new) result->blocks_.push_back(view.storage().get());
    range = {entry->second, static_cast<std::uint64_t>(view.data() - block.data()), view.size()};
  }
  return result;
}

Export::~Export() {
  for (const auto& storage : storages_) holder_->Remove(Holder::By::kMapping, *storage);
  holder_->exports().Remove();
}

absl::StatusOr<UniqueFd> Export::OpenBlock(std::size_t index) const {
  Allocation& allocation = *blocks_[index]->allocation();
  allocation.MarkExported();
  return allocation.block().Export(writable_);
}

}  // namespace gpumemd::server
