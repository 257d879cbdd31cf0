#include "server/persistence/record.h"

#include <algorithm>

#include "common/base/range.h"
#include "common/status.h"
#include "server/persistence/encoding.h"

namespace gpumemd::server {
namespace {

using std::chrono::microseconds;

constexpr std::string_view kMagic = "gpumemd\n";
constexpr std::uint64_t kFormat = 4;

// A tensor as it is stored, before its layout has been checked.
struct StoredTensor {
  static void Fields(auto& io, auto& t) {
    io(t.name, t.buffer, t.dtype, t.shape, t.strides, t.offset);
  }

  std::string name;
  std::uint64_t buffer = 0;
  std::uint64_t dtype = 0;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  std::uint64_t offset = 0;
};

struct StoredManifest {
  std::vector<std::pair<std::string, std::string>> metadata;
  std::vector<StoredTensor> tensors;
  std::vector<StoredTensor> files;  // Since format 2.
};

// What comes before the manifest, and since format 3 after it.
void FirstFields(auto& io, auto& r) {
  io(r.version, r.published_unix_us, r.source_path, r.fingerprint, r.blocks, r.storages, r.buffers);
}
void LastFields(auto& io, auto& r) { io(r.locked, r.transient, r.resident, r.segments); }

// A GPU that is missing may have been replaced, so the first GPU stands in for it. The CPU never
// does: a daemon without any GPU is more likely to have started before the driver.
absl::StatusOr<std::shared_ptr<BlockPool>> SubstituteFor(const Record::PoolId& place,
                                                         const Pools& pools) {
  const bool on_cpu = place.device_uuid.starts_with("CPU");
  auto first = pools.FindPool(on_cpu ? "cpu" : "", place.pinned);
  return first.ok() && (*first)->device().is_cpu() == on_cpu ? first : place.FindIn(pools);
}

absl::Status CheckBlock(const Record::Block& block) {
  if (block.size > 0 && block.size % kBlockBytes == 0) return absl::OkStatus();
  return Error(Reason::kOutOfRange, "a block has {} bytes", block.size);
}

absl::Status CheckTime(microseconds since_epoch) {
  constexpr auto kMost = duration_cast<microseconds>(std::chrono::system_clock::duration::max());
  if (since_epoch >= -kMost && since_epoch <= kMost) return absl::OkStatus();
  return Error(Reason::kOutOfRange, "its time is beyond the clock's range");
}

absl::Status CheckInside(const auto& wholes, std::uint64_t index, std::uint64_t offset,
                         std::uint64_t size, std::string_view part) {
  if (index < wholes.size()) return Range::Within(wholes[index].size, offset, size, part).status();
  return Error(Reason::kOutOfRange, "{} refers to number {} of {}", part, index, wholes.size());
}

absl::StatusOr<Manifest::Tensor> CheckTensor(const Record& record, StoredTensor tensor) {
  const auto dtype = static_cast<Dtype>(std::min<std::uint64_t>(tensor.dtype, UINT8_MAX));
  ASSIGN_OR_RETURN(
      TensorLayout layout,
      TensorLayout::Make(dtype, std::move(tensor.shape), std::move(tensor.strides), tensor.offset));
  RETURN_IF_ERROR(CheckInside(record.buffers, tensor.buffer, layout.begin_byte(),
                              layout.end_byte() - layout.begin_byte(), "a tensor"));
  return Manifest::Tensor{std::move(tensor.name), tensor.buffer, std::move(layout)};
}

absl::Status Complete(Record& record, StoredManifest stored) {
  RETURN_IF_ERROR(CheckTime(microseconds(record.published_unix_us)));
  for (const Record::Block& block : record.blocks) RETURN_IF_ERROR(CheckBlock(block));
  for (const Record::Segment& segment : record.segments) {
    RETURN_IF_ERROR(CheckBlock(segment.block));
    RETURN_IF_ERROR(Range::Within(segment.block.size, 0, segment.size, "a segment"));
  }
  for (const Record::Storage& storage : record.storages) {
    if (storage.size == 0) continue;
    RETURN_IF_ERROR(
        CheckInside(record.blocks, storage.block, storage.offset, storage.size, "a storage"));
  }
  for (const Record::Buffer& buffer : record.buffers) {
    RETURN_IF_ERROR(
        CheckInside(record.storages, buffer.storage, buffer.offset, buffer.size, "a buffer"));
  }
  Manifest manifest{.metadata = {stored.metadata.begin(), stored.metadata.end()}};
  for (StoredTensor& tensor : stored.tensors) {
    ASSIGN_OR_RETURN(Manifest::Tensor checked, CheckTensor(record, std::move(tensor)));
    manifest.tensors.push_back(std::move(checked));
  }
  for (StoredTensor& file : stored.files) {
    ASSIGN_OR_RETURN(Manifest::Tensor checked, CheckTensor(record, std::move(file)));
    manifest.tensors.emplace_back(std::move(checked)).is_file = true;
  }
  record.manifest = std::make_shared<Manifest>(std::move(manifest));
  return absl::OkStatus();
}

}  // namespace

Record::PoolId Record::PoolId::Of(const BlockPool& pool) {
  const DeviceInfo& device = pool.device().info();
  PoolId id{device.uuid, pool.pinned()};
  if (!device.driver_uuid.empty()) {
    id.device_uuid += fmt::format(" {} {}", device.driver_uuid, device.vulkan_memory_type);
  }
  return id;
}

absl::StatusOr<std::shared_ptr<BlockPool>> Record::PoolId::FindIn(const Pools& pools) const {
  const std::string name = device_uuid.substr(0, device_uuid.find(' '));
  // An empty name would stand for the default device.
  return pools.FindPool(name.empty() ? "?" : name, pinned);
}

absl::Status Record::PoolId::ExpectImportable(const BlockPool& pool) const {
  const auto driver_of = [](const std::string& text) {
    return text.substr(std::min(text.find(' '), text.size()));
  };
  if (driver_of(device_uuid) == driver_of(Of(pool).device_uuid)) return absl::OkStatus();
  return Error(
      Reason::kUnsupported, "its memory is from {}, and {} cannot import that",
      driver_of(device_uuid).empty() ? "the CUDA backend" : "a Vulkan driver that is not in use",
      pool.device().info().id);
}

Record Record::Of(const Bundle& bundle) {
  const auto published = std::chrono::floor<microseconds>(bundle.info.published);
  Record record{
      .version = bundle.info.version,
      .published_unix_us = static_cast<std::uint64_t>(published.time_since_epoch().count()),
      .source_path = bundle.info.source_path,
      .fingerprint = bundle.fingerprint,
      .manifest = bundle.manifest,
      .locked = bundle.info.locked && !bundle.lock_is_declared,
      .transient = bundle.transient,
      .resident = false,
      .follows = bundle.info.follows,
      .added_keys = bundle.added_keys};
  const Footprint& footprint = *bundle.footprint;
  for (const Footprint::Block& block : footprint.blocks) record.blocks.push_back({0, block.size});
  for (const auto& [pool, block, offset, size] : footprint.storages) {
    record.storages.push_back({PoolId::Of(*pool), block, offset, size});
  }
  for (const auto& [storage, offset, size] : footprint.buffers) {
    const BlockPool& home = *bundle.homes[record.buffers.size()];
    record.buffers.push_back({storage, offset, size, PoolId::Of(home)});
  }
  return record;
}

absl::StatusOr<Bundle> Record::ToBundle(const std::string& name, const Pools& pools) const {
  Bundle bundle{.info = {.name = name,
                         .version = version,
                         .tensor_count = manifest->CountTensors(),
                         .source_path = source_path,
                         .locked = locked,
                         .follows = follows},
                .manifest = manifest,
                .fingerprint = fingerprint,
                .added_keys = added_keys,
                .transient = transient};
  bundle.info.published += microseconds(published_unix_us);
  Footprint footprint{.blocks = std::vector<Footprint::Block>(blocks.size())};
  for (const auto& [place, block, offset, size] : storages) {
    auto pool = place.FindIn(pools);
    if (!pool.ok()) pool = SubstituteFor(place, pools);
    RETURN_IF_ERROR(pool);
    footprint.storages.push_back({*pool, block, offset, size});
    if (size > 0) footprint.blocks[block] = {*pool, blocks[block].size};
  }
  if (!std::ranges::all_of(footprint.blocks, &Footprint::Block::size)) {
    return Error(Reason::kBadFile, "its record has a block without storage");
  }
  for (const auto& [storage, offset, size, home] : buffers) {
    footprint.buffers.push_back({storage, offset, size});
    // One that was moved off a GPU that has gone is at home where it is.
    bundle.homes.push_back(home.FindIn(pools).value_or(footprint.storages[storage].pool));
  }
  bundle.SetFootprint(std::move(footprint));
  return bundle;
}

std::string Record::Encode() const {
  Encoder write(kMagic);
  write(kFormat);
  FirstFields(write, *this);
  write(manifest->metadata);
  for (const bool files : {false, true}) {
    write(std::ranges::count(manifest->tensors, files, &Manifest::Tensor::is_file));
    for (const auto& [name, buffer, layout, is_file] : manifest->tensors) {
      if (is_file != files) continue;
      write(StoredTensor{name, buffer, static_cast<std::uint64_t>(layout.dtype()), layout.shape(),
                         layout.strides(), layout.offset_bytes()});
    }
  }
  LastFields(write, *this);
  write(follows, added_keys);
  return write.Take();
}

absl::StatusOr<Record> Record::Decode(std::string_view bytes) {
  Decoder read(bytes);
  if (!read.Skip(kMagic)) return Error(Reason::kBadFile, "it is no record of gpumemd's");
  std::uint64_t format = 0;
  read(format);
  if (format == 0 || format > kFormat) {
    return Error(Reason::kUnsupported,
                 "its record has format {}, and this release knows only 1 to {}", format, kFormat);
  }
  Record record;
  StoredManifest manifest;
  FirstFields(read, record);
  read(manifest.metadata, manifest.tensors);
  if (format >= 2) read(manifest.files);
  if (format >= 3) LastFields(read, record);
  if (format >= 4) {
    read(record.follows, record.added_keys);
  } else if (!record.source_path.empty()) {
    for (const auto& [key, value] : manifest.metadata) record.added_keys.push_back(key);
  }
  if (!read.ended_exactly()) return Error(Reason::kBadFile, "its record has the wrong length");
  RETURN_IF_ERROR(Annotate(Complete(record, std::move(manifest)), "its record is damaged"));
  return record;
}

}  // namespace gpumemd::server
