#include "server/catalogue/bundle.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "common/format/side_files.h"
#include "common/status.h"

namespace gpumemd::server {
namespace {

constexpr std::size_t kMaxNameBytes = 1024;
constexpr std::size_t kMaxTensorNameBytes = 4096;
constexpr std::size_t kMaxMetadataBytes = 1 * kMiB;

std::uint64_t ContentBytes(const Manifest::Tensor& tensor) {
  return tensor.name.size() + (2 * sizeof(std::int64_t) * tensor.layout.shape().size());
}

}  // namespace

std::uint64_t Manifest::CountTensors() const {
  return std::ranges::count(tensors, false, &Tensor::is_file);
}

void Bundle::SetBuffers(const std::vector<View>& views) {
  DropBuffers();
  residence = std::make_shared<char>();
  for (const View& view : views) {
    if (homes.size() == buffers.size()) homes.push_back(view.storage()->pool());
    buffers.push_back(view.ReadOnly());
    storages.insert(view.storage().get());
  }
  SetFootprint(Footprint::Of(views, MovableBuffers(views.size())));
  info.resident_bytes = info.device_bytes;
}

void Bundle::SetFootprint(Footprint shape) {
  info.device_bytes.clear();
  for (const Footprint::Storage& storage : shape.storages) {
    info.device_bytes[storage.pool->device().info().id] += storage.size;
  }
  info.moved = false;
  for (std::size_t i = 0; i < homes.size(); ++i) {
    info.moved |= &homes[i]->device() != &shape.storages[shape.buffers[i].storage].pool->device();
  }
  footprint = std::make_shared<Footprint>(std::move(shape));
}

void Bundle::DropBuffers() {
  activity->Touch(last_use());
  buffers.clear();
  storages.clear();
  residence = nullptr;
  info.resident_bytes.clear();
}

std::vector<bool> Bundle::MovableBuffers(std::size_t count) const {
  std::vector<bool> movable(count);
  if (count > 0) movable[0] = true;
  for (const Manifest::Tensor& tensor : manifest->tensors) {
    if (!tensor.is_file) movable[tensor.buffer] = true;
  }
  return movable;
}

std::string Bundle::OnlyDevice() const {
  const std::vector<bool> movable = MovableBuffers(footprint->buffers.size());
  std::set<std::string> devices;
  for (std::size_t i = 0; i < movable.size(); ++i) {
    const Footprint::Storage& storage = footprint->storages[footprint->buffers[i].storage];
    if (movable[i]) devices.insert(storage.pool->device().info().id);
  }
  return devices.size() == 1 ? *devices.begin() : "";
}

Metadata Bundle::AddedMetadata() const {
  Metadata added;
  for (const std::string& key : added_keys) {
    if (const auto found = manifest->metadata.find(key); found != manifest->metadata.end())
      added.insert(*found);
  }
  return added;
}

Tier Bundle::tier() const {
  if (resident()) return Tier::kDevice;
  if (host) return Tier::kHost;
  return disk ? Tier::kDisk : Tier::kSource;
}

bool Bundle::in_use() const { return std::ranges::any_of(storages, &Storage::in_use); }

Activity::Clock::time_point Bundle::last_use() const {
  Activity::Clock::time_point last = activity->last_use();
  for (const Storage* storage : storages) last = std::max(last, storage->released());
  return last;
}

BundleInfo Bundle::CurrentInfo() const {
  BundleInfo current = info;
  current.tier = tier();
  current.kept = *kept && (resident() || host);
  current.durable = disk != nullptr;
  current.host_bytes = host ? host->size() : 0;
  current.disk_bytes = disk ? disk->size : 0;
  current.last_used = std::chrono::system_clock::now();
  if (!in_use()) current.last_used -= Activity::Clock::now() - last_use();
  const TierCounters& counters = activity->counters();
  current.hits = counters.hits;
  current.evictions = counters.evictions;
  current.wakes = counters.wakes;
  current.wake_us = counters.wake_us;
  return current;
}

std::uint64_t Bundle::BookkeepingBytes() const {
  constexpr std::uint64_t kBundleBytes = 5 * kKiB;  // A record takes at least a page.
  constexpr std::uint64_t kEntryBytes = 256;
  std::uint64_t content = info.name.size() + info.source_path.size() + fingerprint.size();
  for (const auto& [key, value] : manifest->metadata) content += key.size() + value.size();
  for (const Manifest::Tensor& tensor : manifest->tensors) content += ContentBytes(tensor);
  const std::uint64_t entries = manifest->metadata.size() + manifest->tensors.size() + homes.size();
  return kBundleBytes + (kEntryBytes * entries) + (2 * content);
}

BundleDescription Bundle::Describe(const std::vector<std::shared_ptr<const Holder>>& candidates,
                                   std::size_t listed) const {
  BundleDescription description{CurrentInfo()};
  for (const auto& candidate : candidates) {
    std::optional<LeaseInfo> holder = candidate->Describe(storages);
    if (holder && description.bundle.holder_count++ < listed) {
      description.holders.push_back(*std::move(holder));
    }
  }
  return description;
}

absl::Status ValidateBundleName(std::string_view name) {
  if (name.empty() || name.size() > kMaxNameBytes ||
      std::ranges::any_of(name, absl::ascii_iscntrl)) {
    return Error(Reason::kInvalidArgument,
                 "the name {} must have 1 to {} bytes and no control characters", Quote(name),
                 kMaxNameBytes);
  }
  return absl::OkStatus();
}

absl::Status ValidateManifest(const Manifest& manifest, const Limits& limits) {
  std::uint64_t bytes = 0;
  for (const auto& [key, value] : manifest.metadata) bytes += key.size() + value.size();
  if (bytes > kMaxMetadataBytes) {
    return Error(Reason::kLimitExceeded, "the metadata has {} bytes, and at most {} are allowed",
                 bytes, kMaxMetadataBytes);
  }
  absl::flat_hash_set<std::pair<std::string_view, bool>> names;
  names.reserve(manifest.tensors.size());
  for (const Manifest::Tensor& tensor : manifest.tensors) {
    if (tensor.name.size() > kMaxTensorNameBytes) {
      return Error(Reason::kInvalidArgument, "tensor {}: its name is longer than {} bytes",
                   Quote(tensor.name), kMaxTensorNameBytes);
    }
    if (tensor.is_file) RETURN_IF_ERROR(format::CheckSideFilePath(tensor.name));
    if (!names.emplace(tensor.name, tensor.is_file).second) {
      return Error(Reason::kInvalidArgument, "tensor {}: the name is used twice",
                   Quote(tensor.name));
    }
    bytes += ContentBytes(tensor);
  }
  return ValidateManifestSize(manifest.tensors.size(), bytes, limits);
}

absl::Status ValidateManifestSize(std::uint64_t tensors, std::uint64_t bytes,
                                  const Limits& limits) {
  if (tensors > limits.bundle_tensors) {
    return Error(Reason::kLimitExceeded, "the bundle has {} tensors, and at most {} are allowed",
                 tensors, limits.bundle_tensors);
  }
  if (bytes > limits.manifest_bytes) {
    return Error(Reason::kLimitExceeded,
                 "the bundle's manifest has at least {} bytes, and at most {} are allowed", bytes,
                 limits.manifest_bytes);
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::server
