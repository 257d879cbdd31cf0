#include "gpumemd/bundle_mapping.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <mutex>
#include <set>

#include "client/cpp/local/export.h"
#include "client/cpp/placement.h"
#include "client/cpp/reference.h"
#include "client/cpp/relocation.h"

namespace gpumemd {
namespace {

using internal::BufferList;
using internal::Placement;
using Exports = std::vector<std::shared_ptr<internal::Export>>;

// A bundle that the daemon holds ready for mapping.
struct Offer {
  Exports exports;
  Placement placement;
  // Of the buffers that copies stand in for, so that the mapping holds the bundle all the same.
  Exports originals;
};

absl::StatusOr<Offer> AskFor(const Bundle& bundle, const BufferList& list,
                             const std::map<std::size_t, std::uint64_t>& wanted_offsets = {}) {
  Offer offer;
  ASSIGN_OR_RETURN(offer.exports, internal::ConnectionOf(bundle)->mapper().Ask(
                                      list.Handles(), /*writable=*/false, wanted_offsets));

  auto& [blocks, starts, buffer_of, spots] = offer.placement;
  for (const auto& part : offer.exports) {
    for (const v1::ExportedRange& range : part->response().ranges()) {
      starts.push_back({blocks.size() + range.block(), range.offset_bytes()});
    }
    blocks.insert(blocks.end(), part->response().blocks().begin(), part->response().blocks().end());
  }
  buffer_of = list.buffer_of;
  for (const auto& [name, tensor] : bundle.tensors()) {
    const std::optional<std::size_t> buffer = buffer_of[spots.size()];
    std::optional<Placement::Spot>& spot = spots.emplace_back();
    if (!buffer) continue;
    spot = starts.at(*buffer);
    spot->offset += list.shifts[*buffer] + tensor.layout.offset_bytes();
  }
  return offer;
}

// Comes as near to `expected` as copies of small blocks can. The layouts must equal `mapped`.
absl::StatusOr<Offer> AskToFit(const Bundle& bundle, const MappedTensors& mapped,
                               const Placement& expected) {
  ASSIGN_OR_RETURN(BufferList list, BufferList::Of(bundle.tensors()));
  auto wanted_offsets = WantedOffsets(expected, list);
  ASSIGN_OR_RETURN(Offer offer, AskFor(bundle, list, wanted_offsets));
  if (ComparePlacements(mapped, expected, offer.placement).ok()) return offer;
  const auto relocations = PlanRelocations(bundle.tensors(), expected, offer.placement);
  if (relocations.empty()) return offer;

  offer = {};
  std::set<std::string> handles;
  for (const internal::Relocation& relocation : relocations) {
    handles.insert(list.buffers[relocation.buffer].handle());
    wanted_offsets.erase(relocation.buffer);
  }
  ASSIGN_OR_RETURN(Exports originals, internal::ConnectionOf(bundle)->mapper().Ask(
                                          {handles.begin(), handles.end()}, /*writable=*/false));
  RETURN_IF_ERROR(Relocate(relocations, expected, list));
  ASSIGN_OR_RETURN(offer, AskFor(bundle, list, wanted_offsets));
  offer.originals = std::move(originals);
  return offer;
}

}  // namespace

class BundleMapping::Contents {
 public:
  static absl::StatusOr<std::shared_ptr<Contents>> Map(const Bundle& bundle) {
    ASSIGN_OR_RETURN(const BufferList list, BufferList::Of(bundle.tensors()));
    ASSIGN_OR_RETURN(Offer offer, AskFor(bundle, list));
    std::shared_ptr<Contents> contents(new Contents, [](Contents* doomed) {
      // CUDA does not survive a fork.
      if (doomed->process_ == ::getpid()) delete doomed;
    });
    for (const auto& part : offer.exports) {
      ASSIGN_OR_RETURN(const internal::Reservations places, part->Reserve());
      contents->places_.insert(contents->places_.end(), places.begin(), places.end());
    }
    contents->placement_ = std::move(offer.placement);
    contents->ListTensors(bundle);
    RETURN_IF_ERROR(contents->Replace(bundle, std::move(offer.exports), {}));
    return contents;
  }

  const MappedTensors& tensors() const { return tensors_; }

  std::optional<std::uint64_t> version() const {
    const std::lock_guard lock(mutex_);
    return version_;
  }

  absl::Status Unmap() {
    RETURN_IF_ERROR(ExpectOwnProcess());
    const std::lock_guard lock(mutex_);
    exports_.clear();
    version_.reset();
    return absl::OkStatus();
  }

  absl::Status Remap(const Bundle& bundle) {
    RETURN_IF_ERROR(ExpectOwnProcess());
    const std::string context = fmt::format("version {} of {} does not fit the mapping",
                                            bundle.info().version, Quote(bundle.info().name));
    RETURN_IF_ERROR(Annotate(internal::CompareLayouts(tensors_, bundle.tensors()), context));
    ASSIGN_OR_RETURN(Offer offer, AskToFit(bundle, tensors_, placement_));
    RETURN_IF_ERROR(Annotate(ComparePlacements(tensors_, placement_, offer.placement), context));
    for (const auto& part : offer.originals) RETURN_IF_ERROR(part->Hold());
    return Replace(bundle, std::move(offer.exports), std::move(offer.originals));
  }

 private:
  absl::Status ExpectOwnProcess() const {
    if (process_ == ::getpid()) return absl::OkStatus();
    return Error(Reason::kForked, "this mapping belongs to process {}", process_);
  }

  void ListTensors(const Bundle& bundle) {
    auto spot = placement_.spots.begin();
    for (const auto& [name, tensor] : bundle.tensors()) {
      MappedTensor mapped{.dtype = tensor.layout.dtype(),
                          .shape = tensor.layout.shape(),
                          .strides = tensor.layout.strides()};
      if (const std::optional<Placement::Spot>& own = *spot++) {
        mapped.data = places_[own->block]->data() + own->offset;
        mapped.cuda_device = places_[own->block]->cuda_device();
      }
      tensors_.emplace_hint(tensors_.end(), name, std::move(mapped));
    }
  }

  // `offered` has a block for each place. `held` stays for as long as those are mapped.
  absl::Status Replace(const Bundle& bundle, Exports offered, Exports held) {
    const std::lock_guard lock(mutex_);
    exports_.clear();
    version_.reset();
    Exports exports = std::move(offered);  // A failure unmaps them while the lock is still held.
    std::span places(places_);
    for (const auto& part : exports) {
      const std::size_t count = part->response().blocks_size();
      RETURN_IF_ERROR(internal::ConnectionOf(bundle)->mapper().Redeem(*part, places.first(count)));
      places = places.subspan(count);
    }
    exports_ = std::move(exports);
    std::ranges::move(held, std::back_inserter(exports_));
    version_ = bundle.info().version;
    return absl::OkStatus();
  }

  const pid_t process_ = ::getpid();
  MappedTensors tensors_;
  Placement placement_;
  internal::Reservations places_;  // One for each block.

  mutable std::mutex mutex_;  // Guards what follows, and what is mapped at the places.
  Exports exports_;
  std::optional<std::uint64_t> version_;
};

absl::StatusOr<BundleMapping> Bundle::Map() const {
  ASSIGN_OR_RETURN(auto contents, Recovering(internal::ConnectionOf(*this), [this] {
                     return BundleMapping::Contents::Map(*this);
                   }));
  return BundleMapping(std::move(contents));
}

const MappedTensors& BundleMapping::tensors() const { return contents_->tensors(); }

absl::StatusOr<MappedTensor> BundleMapping::Find(std::string_view name) const {
  if (const auto found = tensors().find(name); found != tensors().end()) return found->second;
  return Error(Reason::kInvalidArgument, "the mapping has no tensor {}", Quote(name));
}

std::optional<std::uint64_t> BundleMapping::version() const { return contents_->version(); }

absl::Status BundleMapping::Unmap() const { return contents_->Unmap(); }

absl::Status BundleMapping::Remap(const Bundle& bundle) const {
  return Recovering(internal::ConnectionOf(bundle), [&] { return contents_->Remap(bundle); });
}

}  // namespace gpumemd
