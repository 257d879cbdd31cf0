#include "gpumemd/bundle_mapping.h"

#include <fmt/format.h>
#include <unistd.h>

#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "client/cpp/local/export.h"
#include "client/cpp/placement.h"
#include "client/cpp/reference.h"

namespace gpumemd {
namespace {

using internal::Placement;
using Exports = std::vector<std::shared_ptr<internal::Export>>;

// A bundle that the daemon holds ready for mapping.
struct Offer {
  Exports exports;
  Placement placement;
};

absl::StatusOr<Offer> AskFor(const Bundle& bundle) {
  std::vector<std::string> handles;
  absl::flat_hash_map<const internal::Reference*, std::size_t> index_of;
  const auto key = [](const Tensor& tensor) {
    return internal::Access::ReferenceOf(tensor.buffer).get();
  };
  for (const auto& [name, tensor] : bundle.tensors()) {
    if (tensor.layout.size_bytes() > 0 &&
        index_of.try_emplace(key(tensor), handles.size()).second) {
      RETURN_IF_ERROR(internal::CheckUsable(tensor.buffer));
      handles.push_back(tensor.buffer.handle());
    }
  }
  Offer offer;
  ASSIGN_OR_RETURN(offer.exports,
                   internal::ConnectionOf(bundle)->mapper().Ask(handles, /*writable=*/false));

  auto& [blocks, spots] = offer.placement;
  std::vector<Placement::Spot> starts;  // Of the handles.
  for (const auto& part : offer.exports) {
    for (const v1::ExportedRange& range : part->response().ranges()) {
      starts.push_back({blocks.size() + range.block(), range.offset_bytes()});
    }
    blocks.insert(blocks.end(), part->response().blocks().begin(), part->response().blocks().end());
  }
  for (const auto& [name, tensor] : bundle.tensors()) {
    std::optional<Placement::Spot>& spot = spots.emplace_back();
    if (tensor.layout.size_bytes() == 0) continue;
    spot = starts.at(index_of.at(key(tensor)));
    spot->offset += tensor.layout.offset_bytes();
  }
  return offer;
}

}  // namespace

class BundleMapping::Contents {
 public:
  static absl::StatusOr<std::shared_ptr<Contents>> Map(const Bundle& bundle) {
    ASSIGN_OR_RETURN(Offer offer, AskFor(bundle));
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
    RETURN_IF_ERROR(contents->Replace(bundle, std::move(offer.exports)));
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
    ASSIGN_OR_RETURN(Offer offer, AskFor(bundle));
    RETURN_IF_ERROR(Annotate(ComparePlacements(tensors_, placement_, offer.placement), context));
    return Replace(bundle, std::move(offer.exports));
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

  // `offered` has a block for each place.
  absl::Status Replace(const Bundle& bundle, Exports offered) {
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
