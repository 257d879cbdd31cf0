#include "server/operations/exports.h"

#include <algorithm>
#include <map>

#include "server/operations/copies.h"
#include "server/operations/streams.h"

namespace gpumemd::server {
namespace {

// Bytes that are wanted at an offset in a block.
struct WantedPart {
  // How far they would move, modulo 2^64.
  std::uint64_t shift() const {
    return place.block_offset - view->storage()->allocation()->offset() - view->offset();
  }
  const Block* block() const { return &view->storage()->allocation()->block(); }
  std::uint64_t end() const { return place.block_offset + place.size; }

  View* view;
  WantedPlace place;
};

// Whether the parts are not where they are wanted, and copying them into one small block would put
// them there. They are sorted by their wanted offsets.
bool NeedCopies(std::span<const WantedPart> parts) {
  const WantedPart& first = parts.front();
  const WantedPart* furthest = &first;
  bool in_place = first.block()->size() == kBlockBytes;
  for (const WantedPart& part : parts) {
    // Parts may overlap only in bytes that they share now.
    const bool collides = part.place.block_offset < furthest->end() &&
                          (part.block() != furthest->block() || part.shift() != furthest->shift());
    if (collides || !part.view->storage()->sealed() ||
        &part.view->device() != &first.view->device() || part.place.block_size != kBlockBytes ||
        part.place.block_offset > kBlockBytes || part.end() > kBlockBytes) {
      return false;
    }
    if (part.end() > furthest->end()) furthest = &part;
    in_place = in_place && part.block() == first.block() && part.shift() == 0;
  }
  return !in_place;
}

// Points each part's view at its copy in a new block, and adds what it was to `originals`.
absl::Status CopyToOwnBlock(Caller& caller, std::span<const WantedPart> parts,
                            std::vector<View>& originals) {
  const std::uint64_t size = std::ranges::max(parts, {}, &WantedPart::end).end();
  ASSIGN_OR_RETURN(const View block, caller.NewStorage(size, parts.front().view->device().info().id,
                                                       {.staging = true, .dedicated = true}));
  for (const WantedPart& part : parts) {
    ASSIGN_OR_RETURN(const View copy,
                     block.Slice(part.place.block_offset, part.place.size, "copy"));
    RETURN_IF_ERROR(CopyViews(caller, copy, *part.view, {.wait = &part == &parts.back()}));
    originals.push_back(std::exchange(*part.view, copy.ReadOnly()));
  }
  return block.storage()->Seal();
}

// Narrows the views to their wanted parts, and has copies stand in where that helps. Returns the
// views that were copied.
absl::StatusOr<std::vector<View>> Arrange(Caller& caller, std::span<const WantedPlace> places,
                                          std::vector<View>& views) {
  std::map<std::uint32_t, std::vector<WantedPart>> blocks;
  for (std::size_t i = 0; i < places.size(); ++i) {
    ASSIGN_OR_RETURN(views[i], views[i].Slice(places[i].offset, places[i].size, "wanted place"));
    if (places[i].size > 0) blocks[places[i].block].push_back({&views[i], places[i]});
  }
  std::vector<View> originals;
  for (auto& [number, parts] : blocks) {
    std::ranges::sort(parts, {}, [](const WantedPart& part) { return part.place.block_offset; });
    if (NeedCopies(parts)) RETURN_IF_ERROR(CopyToOwnBlock(caller, parts, originals));
  }
  return originals;
}

}  // namespace

absl::StatusOr<IssuedTicket> IssueTicket(Caller& caller, const ExportParams& params) {
  if (!params.wanted_places.empty() && params.wanted_places.size() != params.handles.size()) {
    return Error(Reason::kInvalidArgument, "there are {} wanted places for {} handles",
                 params.wanted_places.size(), params.handles.size());
  }
  std::vector<View> views;
  for (const std::string_view handle : params.handles) {
    ASSIGN_OR_RETURN(View view, caller.Find<View>(handle));
    RETURN_IF_ERROR(AwaitEarlierWork(caller, view, {}));
    views.push_back(std::move(view));
  }
  // Once the export exists, it is what keeps the storage from moving.
  std::vector<std::shared_ptr<void>> anchors;
  for (View& view : views) {
    ASSIGN_OR_RETURN(anchors.emplace_back(), view.Anchor(caller.interrupt()));
  }

  ASSIGN_OR_RETURN(const std::vector<View> originals, Arrange(caller, params.wanted_places, views));
  const Export::Options options{.writable = params.writable,
                                .limit = caller.engine().limits().exports,
                                .budget = caller.lease().budget(),
                                .originals = originals};
  IssuedTicket issued;
  ASSIGN_OR_RETURN(issued.ticket, Export::Create(views, caller.lease().holder(), options));
  ASSIGN_OR_RETURN(issued.id, caller.Add(issued.ticket));
  return issued;
}

}  // namespace gpumemd::server
