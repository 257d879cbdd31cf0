#include "server/transfer/ticket.h"

#include "common/status.h"

namespace gpumemd::server {
namespace {

// Whether only a copy of `view` can lie at `offset` in a block like its own.
bool NeedsCopyAt(const View& view, std::uint64_t offset) {
  const std::shared_ptr<Allocation>& allocation = view.storage()->allocation();
  return view.size() > 0 && view.storage()->sealed() && allocation->block().size() == kBlockBytes &&
         allocation->offset() + view.offset() != offset && offset <= kBlockBytes - view.size();
}

absl::StatusOr<View> CopyToOwnBlock(Caller& caller, const View& view, std::uint64_t offset) {
  const StorageOptions options{.staging = true, .dedicated = true};
  ASSIGN_OR_RETURN(const View block,
                   caller.NewStorage(offset + view.size(), view.device().info().id, options));
  ASSIGN_OR_RETURN(const View copy, block.Slice(offset, view.size(), "copy"));
  RETURN_IF_ERROR(caller.CopyViews(copy, view, {.wait = true}));
  RETURN_IF_ERROR(copy.storage()->Seal());
  return copy.ReadOnly();
}

}  // namespace

absl::StatusOr<IssuedTicket> IssueTicket(Caller& caller, const ExportOrder& order) {
  std::vector<View> views;
  for (const std::string_view handle : order.handles) {
    ASSIGN_OR_RETURN(View view, caller.FindHandle(handle));
    RETURN_IF_ERROR(caller.AwaitEarlierWork(view, {}));
    views.push_back(std::move(view));
  }
  // Once the export exists, it is what keeps the storage from moving.
  std::vector<std::shared_ptr<void>> anchors;
  for (View& view : views) {
    ASSIGN_OR_RETURN(anchors.emplace_back(), view.Anchor(caller.interrupt()));
  }

  std::vector<View> originals;
  for (const auto& [index, offset] : order.wanted_offsets) {
    if (index >= views.size()) {
      return Error(Reason::kInvalidArgument, "an offset is wanted for handle {}, of only {}", index,
                   views.size());
    }
    if (order.writable || !NeedsCopyAt(views[index], offset)) continue;
    originals.push_back(views[index]);
    ASSIGN_OR_RETURN(views[index], CopyToOwnBlock(caller, originals.back(), offset));
  }

  const Export::Options options{.writable = order.writable,
                                .limit = caller.engine().limits().exports,
                                .budget = caller.lease().budget(),
                                .originals = originals};
  IssuedTicket issued;
  ASSIGN_OR_RETURN(issued.ticket, Export::Create(views, caller.lease().holder(), options));
  ASSIGN_OR_RETURN(issued.id, caller.Add(issued.ticket));
  return issued;
}

}  // namespace gpumemd::server
