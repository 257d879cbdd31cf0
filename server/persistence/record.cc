#include "server/persistence/record.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "common/base/range.h"
#include "common/status.h"

namespace gpumemd::server {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagic = "gpumemd\n";
constexpr std::uint64_t kFormat = 2;

// A tensor as it is stored, before its layout has been checked.
struct StoredTensor {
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

// Gives `io` the fields of a structure in their stored order, for writing and reading alike.
template <typename Structure>
void Fields(auto& io, Structure& s) {
  using T = std::remove_const_t<Structure>;
  if constexpr (std::is_same_v<T, Record>) {
    io(s.version, s.published_unix_us, s.source_path, s.fingerprint, s.blocks, s.storages,
       s.buffers);
  } else if constexpr (std::is_same_v<T, Record::PoolId>) {
    io(s.device_uuid, s.pinned);
  } else if constexpr (std::is_same_v<T, Record::Block>) {
    io(s.name, s.size);
  } else if constexpr (std::is_same_v<T, Record::Storage>) {
    io(s.place, s.block, s.offset, s.size);
  } else if constexpr (std::is_same_v<T, Record::Buffer>) {
    io(s.storage, s.offset, s.size, s.home);
  } else if constexpr (std::is_same_v<T, StoredTensor>) {
    io(s.name, s.buffer, s.dtype, s.shape, s.strides, s.offset);
  } else {
    io(s.first, s.second);
  }
}

class Writer {
 public:
  void operator()(const auto&... values) { (Write(values), ...); }
  std::string Take() { return std::move(bytes_); }

 private:
  template <typename T>
  void Write(const T& value) {
    if constexpr (std::is_integral_v<T>) {
      const auto word = std::bit_cast<std::array<char, 8>>(static_cast<std::uint64_t>(value));
      bytes_.append(word.data(), word.size());
    } else if constexpr (std::is_same_v<T, std::string>) {
      Write(value.size());
      bytes_ += value;
    } else if constexpr (std::ranges::range<T>) {
      Write(value.size());
      for (const auto& element : value) Write(element);
    } else {
      Fields(*this, value);
    }
  }

  std::string bytes_{kMagic};
};

// Once the bytes have run out, all that it reads is zero or empty.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  void operator()(auto&... values) { (Read(values), ...); }
  bool ended_exactly() const { return !overrun_ && rest_.empty(); }

 private:
  std::string_view Take(std::uint64_t size) {
    overrun_ |= size > rest_.size();
    if (overrun_) return "";
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  template <typename T>
  void Read(T& value) {
    std::uint64_t word = 0;
    if constexpr (std::is_integral_v<T>) {
      const std::string_view bytes = Take(sizeof word);
      std::memcpy(&word, bytes.data(), bytes.size());
      value = static_cast<T>(word);
    } else if constexpr (std::is_same_v<T, std::string>) {
      Read(word);
      value = Take(word);
    } else if constexpr (std::ranges::range<T>) {
      for (Read(word); word > 0 && !overrun_; --word) Read(value.emplace_back());
    } else {
      Fields(*this, value);
    }
  }

  std::string_view rest_;
  bool overrun_ = false;
};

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
  for (const Record::Block& block : record.blocks) {
    if (block.size == 0 || block.size % kBlockBytes != 0) {
      return Error(Reason::kOutOfRange, "a block has {} bytes", block.size);
    }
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

std::string Record::Encode() const {
  Writer write;
  write(kFormat, *this, manifest->metadata);
  for (const bool files : {false, true}) {
    write(std::ranges::count(manifest->tensors, files, &Manifest::Tensor::is_file));
    for (const auto& [name, buffer, layout, is_file] : manifest->tensors) {
      if (is_file != files) continue;
      write(StoredTensor{name, buffer, static_cast<std::uint64_t>(layout.dtype()), layout.shape(),
                         layout.strides(), layout.offset_bytes()});
    }
  }
  return write.Take();
}

absl::StatusOr<Record> Record::Decode(std::string_view bytes) {
  if (!bytes.starts_with(kMagic)) return Error(Reason::kBadFile, "it is no record of gpumemd's");
  Reader read(bytes.substr(kMagic.size()));
  std::uint64_t format = 0;
  read(format);
  if (format == 0 || format > kFormat) {
    return Error(Reason::kUnsupported,
                 "its record has format {}, and this release knows only 1 to {}", format, kFormat);
  }
  Record record;
  StoredManifest manifest;
  read(record, manifest.metadata, manifest.tensors);
  if (format >= 2) read(manifest.files);
  if (!read.ended_exactly()) return Error(Reason::kBadFile, "its record has the wrong length");
  RETURN_IF_ERROR(Annotate(Complete(record, std::move(manifest)), "its record is damaged"));
  return record;
}

}  // namespace gpumemd::server
