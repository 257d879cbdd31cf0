#include "server/transfer/load.h"

#include <algorithm>

#include "common/format/checkpoint.h"
#include "common/format/file_tree.h"
#include "common/status.h"
#include "server/transfer/parallel.h"

namespace gpumemd::server {
namespace {

using Clock = std::chrono::steady_clock;

// Cached files need this many to fill the bus. They are fewer than the staging slots for files, so
// that a load from a disk that hangs leaves some.
constexpr int kReaders = 16;
constexpr std::uint64_t kChunkBytes = StagingPool::kSlotBytes;
// A reader goes through this much in order, so that the kernel reads ahead for it in large pieces.
constexpr std::uint64_t kStripeBytes = 32 * kMiB;
constexpr std::chrono::milliseconds kProgressInterval(100);

absl::StatusOr<Manifest> ManifestOf(const format::Checkpoint& checkpoint, Metadata metadata,
                                    const Limits& limits) {
  Manifest manifest{.metadata = std::move(metadata)};
  manifest.metadata.insert(checkpoint.metadata().begin(), checkpoint.metadata().end());
  manifest.tensors.reserve(checkpoint.tensors().size());
  for (const auto& [name, layout] : checkpoint.tensors()) {
    manifest.tensors.push_back({name, 0, layout});
  }
  RETURN_IF_ERROR(ValidateManifest(manifest, limits));
  return manifest;
}

bool IsLoadedFrom(const Bundle& bundle, const format::Checkpoint& checkpoint,
                  const Manifest& manifest, const Device& device) {
  return bundle.fingerprint == checkpoint.fingerprint() &&
         bundle.manifest->metadata == manifest.metadata && !bundle.info.moved &&
         bundle.info.resident_bytes.contains(device.info().id);
}

// Host storage is read into directly, and a GPU's through staging slots.
absl::Status Fill(Caller& caller, const View& target, const format::Checkpoint& checkpoint,
                  ByteCounter& done, Interrupt interrupt) {
  std::array<std::unique_ptr<Lane>, kReaders> lanes;
  const auto stage = [&](std::unique_ptr<Lane>& lane, std::uint64_t offset, std::uint64_t size,
                         Interrupt stop) -> absl::Status {
    if (!lane) {
      ASSIGN_OR_RETURN(lane, Lane::Open(target.device()));
    }
    ASSIGN_OR_RETURN(const auto slot, caller.engine().staging()->TakeForFile(stop));
    RETURN_IF_ERROR(checkpoint.Read(offset, {slot->data, size}));
    return lane->Send(*slot, target.data() + offset, size);
  };
  const auto read = [&](int reader, std::uint64_t stripe, Interrupt stop) -> absl::Status {
    const std::uint64_t end = std::min((stripe + 1) * kStripeBytes, target.size());
    for (std::uint64_t offset = stripe * kStripeBytes; offset < end; offset += kChunkBytes) {
      const std::uint64_t size = std::min(kChunkBytes, end - offset);
      RETURN_IF_ERROR(stop());
      RETURN_IF_ERROR(target.device().is_cpu()
                          ? checkpoint.Read(offset, {target.data() + offset, size})
                          : stage(lanes.at(reader), offset, size, stop));
      done += size;
      caller.Count(Transfer::kLoad, size);
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(Await(target.storage()->zeroed(), interrupt));
  const std::uint64_t stripes = RoundUp(target.size(), kStripeBytes) / kStripeBytes;
  absl::Status status = InParallel(kReaders, stripes, read, interrupt);
  for (const auto& lane : lanes) {
    if (lane) status.Update(lane->Drain());
  }
  return status;
}

}  // namespace

absl::StatusOr<Loaded> Load(Caller& caller, const LoadOrder& order, LoadProgress progress) {
  Engine& engine = caller.engine();
  BundleTable& bundles = engine.bundles();
  const BundleTable::Key key = caller.KeyOf(order.name);
  RETURN_IF_ERROR(ValidateBundleName(order.name));
  ASSIGN_OR_RETURN(const Device* device, engine.pools().FindDevice(order.device));

  ByteCounter done = 0;
  std::uint64_t total = 0;
  const auto report_if_due = [&, due = Clock::now() + kProgressInterval]() mutable -> absl::Status {
    RETURN_IF_ERROR(caller.interrupt()());
    if (Clock::now() < due) return absl::OkStatus();
    due = Clock::now() + kProgressInterval;
    return progress(done, total);
  };
  const std::function<absl::Status()> interrupt = report_if_due;

  // The files are opened only in turn, as they may change during the wait.
  ASSIGN_OR_RETURN(const auto turn, bundles.TakeTurn(key, interrupt));
  RETURN_IF_ERROR(bundles.Expect(key, order.expected_version));
  ASSIGN_OR_RETURN(
      const auto checkpoint,
      format::Checkpoint::Open(format::FileTree::Beneath(order.model_roots), order.path));
  total = checkpoint.image_bytes();
  ASSIGN_OR_RETURN(Manifest manifest, ManifestOf(checkpoint, order.metadata, engine.limits()));
  if (const auto current = bundles.Get(key, order.expected_version);
      current.ok() && !order.force && IsLoadedFrom(**current, checkpoint, manifest, *device)) {
    return Loaded{(*current)->CurrentInfo(), total, /*reused=*/true};
  }

  RETURN_IF_ERROR(progress(0, total));
  ASSIGN_OR_RETURN(const View image,
                   caller.NewStorage(total, device->info().id, {.dedicated = true}));
  RETURN_IF_ERROR(Fill(caller, image, checkpoint, done, interrupt));
  RETURN_IF_ERROR(checkpoint.ExpectUnchanged());
  RETURN_IF_ERROR(image.storage()->Seal());
  RETURN_IF_ERROR(caller.interrupt()());

  Bundle bundle{.info = {.source_path = order.path},
                .manifest = std::make_shared<Manifest>(std::move(manifest)),
                .fingerprint = checkpoint.fingerprint()};
  bundle.Place({image});
  ASSIGN_OR_RETURN(BundleInfo info, bundles.Put(key, std::move(bundle), order.expected_version));
  return Loaded{std::move(info), total};
}

}  // namespace gpumemd::server
