#include "server/operations/publish.h"

#include <algorithm>
#include <map>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "common/status.h"
#include "server/operations/copies.h"
#include "server/operations/streams.h"
#include "server/tiers/disk_tier.h"

namespace gpumemd::server {
namespace {

struct Draft {
  Manifest manifest;
  std::vector<View> buffers;  // One for each distinct handle.
};

absl::StatusOr<Draft> Resolve(Caller& caller, Publication& publication) {
  RETURN_IF_ERROR(ValidateBundleName(publication.name));
  Draft draft{{.metadata = std::move(publication.metadata)}};
  absl::flat_hash_map<std::string, std::size_t> buffer_by_handle;
  const auto add = [&](Publication::Tensor& tensor) -> absl::Status {
    const auto [entry, is_new] = buffer_by_handle.emplace(tensor.handle, draft.buffers.size());
    if (is_new) {
      ASSIGN_OR_RETURN(View buffer, caller.Find<View>(tensor.handle));
      draft.buffers.push_back(std::move(buffer));
    }
    const std::uint64_t begin = tensor.layout.begin_byte();
    RETURN_IF_ERROR(
        draft.buffers[entry->second].Slice(begin, tensor.layout.end_byte() - begin, "its layout"));
    draft.manifest.tensors.push_back(
        {tensor.name, entry->second, std::move(tensor.layout), tensor.is_file});
    return absl::OkStatus();
  };
  for (Publication::Tensor& tensor : publication.tensors) {
    if (const absl::Status status = add(tensor); !status.ok()) {
      return Annotate(status, "tensor " + Quote(tensor.name));
    }
  }
  RETURN_IF_ERROR(ValidateManifest(draft.manifest, caller.engine().limits()));
  return draft;
}

// Tensors that overlap in one storage, and where their copy goes.
struct TensorRun {
  View source;  // The whole storage.
  std::uint64_t begin;
  std::uint64_t end;
  std::uint64_t destination = 0;
};

// The runs that are copied into one new storage, by their storages and in order.
struct Packing {
  std::size_t buffer;
  std::uint64_t size = 0;
  std::vector<TensorRun> runs;
};

using Watches = std::vector<std::shared_ptr<WriteWatch>>;

Watches WatchSources(const std::map<std::string, Packing>& packings) {
  std::map<Storage*, std::vector<ByteRange>> ranges;
  for (const auto& [device, packing] : packings) {
    for (const TensorRun& run : packing.runs) {
      if (run.begin < run.end) ranges[run.source.storage().get()].push_back({run.begin, run.end});
    }
  }
  Watches watches;
  for (auto& [storage, own] : ranges) {
    storage->Watch(watches.emplace_back(std::make_shared<WriteWatch>(std::move(own))));
  }
  return watches;
}

absl::Status ExpectUnwritten(const Watches& watches) {
  if (std::ranges::none_of(watches, &WriteWatch::written)) return absl::OkStatus();
  return Error(Reason::kBusy,
               "a tensor is being written, so its copy might mix old and new bytes; publish once "
               "that has ended");
}

// Points the draft at copies of its tensors, packed into one new storage for each device.
// Tensors that overlap are copied together, so that they stay aliased.
absl::Status ReplaceWithCopies(Caller& caller, Draft& draft, bool dedicated) {
  const auto run_of = [&draft](const Manifest::Tensor& tensor) {
    const View& buffer = draft.buffers[tensor.buffer];
    return TensorRun{View(buffer.storage()), buffer.offset() + tensor.layout.begin_byte(),
                     buffer.offset() + tensor.layout.end_byte()};
  };
  std::vector<Manifest::Tensor*> by_place;
  by_place.reserve(draft.manifest.tensors.size());
  for (Manifest::Tensor& tensor : draft.manifest.tensors) by_place.push_back(&tensor);
  // Storages are taken in the order of their first use, so that equal requests are packed alike.
  absl::flat_hash_map<const Storage*, std::size_t> ranks;
  for (const View& buffer : draft.buffers) ranks.emplace(buffer.storage().get(), ranks.size());
  std::ranges::sort(by_place, {}, [&](const Manifest::Tensor* tensor) {
    const View& buffer = draft.buffers[tensor->buffer];
    return std::tuple(ranks.at(buffer.storage().get()),
                      buffer.offset() + tensor->layout.begin_byte(), tensor);
  });

  std::map<std::string, Packing> packings;
  for (Manifest::Tensor* tensor : by_place) {
    const TensorRun own = run_of(*tensor);
    Packing& packing =
        packings.try_emplace(own.source.device().info().id, Packing{packings.size()}).first->second;
    if (packing.runs.empty() || packing.runs.back().source.storage() != own.source.storage() ||
        packing.runs.back().end <= own.begin) {
      packing.runs.push_back(own);
      // Keeps each element of the run as aligned as it was.
      constexpr std::uint64_t kWidestElement = 16;
      packing.runs.back().destination =
          RoundUp(packing.size, Arena::kAlignment) + (own.begin % kWidestElement);
    }
    TensorRun& run = packing.runs.back();
    run.end = std::max(run.end, own.end);
    packing.size = run.destination + (run.end - run.begin);

    const TensorLayout& old = tensor->layout;
    const std::uint64_t offset =
        run.destination + (own.begin - run.begin) + (old.offset_bytes() - old.begin_byte());
    ASSIGN_OR_RETURN(tensor->layout,
                     TensorLayout::Make(old.dtype(), old.shape(), old.strides(), offset));
    tensor->buffer = packing.buffer;
  }

  const Watches watches = WatchSources(packings);
  RETURN_IF_ERROR(ExpectUnwritten(watches));
  for (const View& buffer : draft.buffers) {
    RETURN_IF_ERROR(buffer.storage()->AwaitWrites(caller.interrupt()));
  }
  std::map<std::size_t, View> copies;
  for (const auto& [device, packing] : packings) {
    ASSIGN_OR_RETURN(
        const View copy,
        caller.NewStorage(packing.size, device, {.dedicated = dedicated, .for_bundle = true}));
    for (const TensorRun& run : packing.runs) {
      ASSIGN_OR_RETURN(const View from, run.source.Slice(run.begin, run.end - run.begin, "copy"));
      ASSIGN_OR_RETURN(const View to, copy.Slice(run.destination, from.size(), "copy"));
      RETURN_IF_ERROR(CopyViews(caller, to, from, {}));
    }
    copies.emplace(packing.buffer, copy);
  }
  draft.buffers.clear();
  for (const auto& [index, copy] : copies) draft.buffers.push_back(copy);
  RETURN_IF_ERROR(Synchronize(caller, {}));
  return ExpectUnwritten(watches);
}

// Seals each storage and waits for the writes that it had accepted. Adds it to `sealed`.
absl::Status SealAll(const Draft& draft, Interrupt interrupt, std::vector<View>& sealed) {
  std::vector<bool> seen(draft.buffers.size());
  for (const Manifest::Tensor& tensor : draft.manifest.tensors) {
    if (seen[tensor.buffer]) continue;
    seen[tensor.buffer] = true;
    const View& buffer = draft.buffers[tensor.buffer];
    // Sealing takes the right to write from everyone, so it needs that right.
    const absl::Status status =
        buffer.writable() || buffer.storage()->sealed()
            ? buffer.storage()->Seal()
            : Error(Reason::kReadOnly, "a read-only handle can only be published as a copy");
    if (!status.ok()) return Annotate(status, "tensor " + Quote(tensor.name));
    sealed.push_back(buffer);
  }
  for (const View& buffer : sealed) RETURN_IF_ERROR(buffer.storage()->AwaitWrites(interrupt));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<BundleInfo> Publish(Caller& caller, Publication publication) {
  BundleTable& bundles = caller.engine().bundles();
  const BundleTable::Key key = caller.KeyOf(publication.name);
  ASSIGN_OR_RETURN(Draft draft, Resolve(caller, publication));
  RETURN_IF_ERROR(bundles.Expect(key, publication.expected_version));
  RETURN_IF_ERROR(Synchronize(caller, {}));
  if (publication.copy) RETURN_IF_ERROR(ReplaceWithCopies(caller, draft, publication.dedicated));

  std::vector<View> sealed;
  absl::Cleanup unseal = [&sealed] {
    for (const View& buffer : sealed) buffer.storage()->Unseal();
  };
  RETURN_IF_ERROR(SealAll(draft, caller.interrupt(), sealed));
  RETURN_IF_ERROR(caller.interrupt()());

  // Once the bundle is in the table, it is what keeps the storage from moving.
  std::vector<std::shared_ptr<void>> anchors;
  for (View& buffer : draft.buffers) {
    ASSIGN_OR_RETURN(anchors.emplace_back(), buffer.Anchor(caller.interrupt()));
  }
  Bundle bundle{.manifest = std::make_shared<Manifest>(std::move(draft.manifest)),
                .transient = publication.durability == Durability::kNone};
  bundle.SetBuffers(draft.buffers);
  Engine& engine = caller.engine();
  if (engine.store() != nullptr && publication.durability == Durability::kNow) {
    auto copy =
        WriteDiskCopy(*engine.store(), key, bundle, engine.staging().get(), caller.interrupt());
    RETURN_IF_ERROR(Annotate(copy.status(), "cannot store " + Quote(key.name)));
    bundle.disk = *std::move(copy);
  }
  ASSIGN_OR_RETURN(BundleInfo info, engine.peers().deltas().Put(key, std::move(bundle),
                                                                publication.expected_version));
  std::move(unseal).Cancel();
  if (publication.durability == Durability::kLater) engine.write_behind().Add(key);
  return info;
}

}  // namespace gpumemd::server
