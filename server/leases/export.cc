#include "server/leases/export.h"

#include "absl/container/flat_hash_map.h"
#include "common/status.h"

namespace gpumemd::server {

absl::StatusOr<Ticket> Export::Create(std::span<const View> views, std::shared_ptr<Holder> holder,
                                      const Options& options) {
  // With its entry in a MappingLog.
  constexpr std::uint64_t kRangeBytes = 768;
  if (!holder->exports().Add(options.limit)) {
    return LimitReached("lease", options.limit, "tickets and mappings");
  }
  std::shared_ptr<Export> result(new Export(std::move(holder), options));
  RETURN_IF_ERROR(result->charge_.Add(kRangeBytes * (views.size() + options.originals.size())));
  for (const View& original : options.originals) result->Hold(original);

  const bool writable = options.writable;
  absl::flat_hash_map<const Block*, std::size_t> indices;
  for (const View& view : views) {
    Range& range = result->ranges_.emplace_back();
    if (writable) RETURN_IF_ERROR(view.WritableSlice(0, {}, "a writable mapping"));
    if (view.size() == 0) continue;
    if (const DeviceInfo& info = view.device().info(); !info.is_cpu() && !info.vmm_export) {
      return Error(Reason::kUnsupported, "the driver cannot export the memory of {}", info.id);
    }
    result->Hold(view);
    if (writable) {
      ASSIGN_OR_RETURN(result->writers_.emplace_back(), view.storage()->OpenWriter({}));
    }
    const Allocation& allocation = *view.storage()->allocation();
    const auto [entry, is_new] = indices.emplace(&allocation.block(), indices.size());
    if (is_new) result->blocks_.push_back(view.storage().get());
    range = {entry->second, allocation.offset() + view.offset(), view.size()};
  }
  return result;
}

Export::~Export() {
  for (const auto& storage : storages_) holder_->Remove(Holder::By::kMapping, *storage);
  holder_->exports().Remove();
}

void Export::Hold(const View& view) {
  holder_->Add(Holder::By::kMapping, *storages_.emplace_back(view.storage()));
}

void Export::MarkMapped() const {
  for (const Storage* storage : blocks_) storage->allocation()->MarkMapped(holder_->identity().id);
}

absl::StatusOr<UniqueFd> Export::OpenBlock(std::size_t index) const {
  return blocks_[index]->allocation()->block().Export(writable_);
}

}  // namespace gpumemd::server
