#include "server/persistence/stored_files.h"

#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "common/status.h"
#include "server/persistence/checksum.h"
#include "server/persistence/encoding.h"
#include "server/persistence/file_io.h"

namespace gpumemd::server {
namespace {

constexpr std::string_view kRecordFileMagic = "gpumemd bundle\n\n";
constexpr std::string_view kIndexMagic = "gpumemd chunks\n\n";
constexpr std::uint64_t kStoredFormat = 1;
constexpr std::uint64_t kFooterBytes = 16;
constexpr std::uint64_t kPageBytes = StateFolder::kDirectBytes;

std::string_view AsText(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Reads all of `bytes`, whose checksum was right, into `fields`.
absl::Status DecodeStored(std::string_view bytes, std::string_view magic, auto&... fields) {
  Decoder read(bytes);
  std::uint64_t format = 0;
  if (read.Skip(magic)) read(format);
  if (format > kStoredFormat) {
    return Error(Reason::kUnsupported, "it has format {}, and this release knows only {}", format,
                 kStoredFormat);
  }
  read(fields...);
  if (format > 0 && read.ended_exactly()) return absl::OkStatus();
  return Error(Reason::kBadFile, "it is malformed");
}

}  // namespace

std::string StemOf(const BundleTable::Key& key) {
  constexpr std::size_t kMostShown = 160;
  std::string shown = (key.tenant.substr(0, 32) + "@" + key.name).substr(0, kMostShown);
  std::ranges::replace_if(
      shown, [](char c) { return !absl::ascii_isalnum(c) && c != '-' && c != '@'; }, '_');
  Encoder encoded("");
  encoded(key.tenant, key.name);
  return fmt::format("{}-{:016x}", shown, Checksum(AsBytes(encoded.Take())));
}

std::string RecordFile::Encode() const {
  Encoder body(kRecordFileMagic);
  body(kStoredFormat, key.tenant, key.name, data_file, data_size, data_checksum, record);
  const std::string bytes = body.Take();
  Encoder whole(bytes);
  whole(Checksum(AsBytes(bytes)));
  return whole.Take();
}

absl::StatusOr<RecordFile> RecordFile::Decode(std::string_view bytes) {
  std::uint64_t checksum = 0;
  const std::string_view body =
      bytes.substr(0, bytes.size() - std::min(bytes.size(), sizeof checksum));
  Decoder(bytes.substr(body.size()))(checksum);
  if (checksum != Checksum(AsBytes(body))) {
    return Error(Reason::kBadFile, "it is damaged or cut short");
  }
  RecordFile file;
  RETURN_IF_ERROR(DecodeStored(body, kRecordFileMagic, file.key.tenant, file.key.name,
                               file.data_file, file.data_size, file.data_checksum, file.record));
  return file;
}

std::string DataIndex::Encode(std::uint64_t& checksum) const {
  Encoder body(kIndexMagic);
  body(kStoredFormat, chunks, key.tenant, key.name, record);
  std::string bytes = body.Take();
  const std::uint64_t size = bytes.size();
  checksum = Checksum(AsBytes(bytes));
  bytes.resize(RoundUp(size + kFooterBytes, kPageBytes) - kFooterBytes);
  Encoder whole(bytes);
  whole(size, checksum);
  return whole.Take();
}

absl::StatusOr<DataIndex> DataIndex::Read(const UniqueFd& file, std::string_view path,
                                          std::uint64_t& size, std::uint64_t& checksum) {
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) return SystemError(fmt::format("cannot read {}", path));
  size = status.st_size;
  absl::Status damaged = Error(Reason::kBadFile, "{} is damaged or cut short", path);
  if (size == 0 || size % kPageBytes != 0) return damaged;

  DirectBuffer buffer;
  MutableBytes bytes = buffer.Get(kPageBytes);
  RETURN_IF_ERROR(ReadAt(file, size - kPageBytes, bytes, path));
  std::uint64_t index_size = 0;
  Decoder(AsText(bytes.last(kFooterBytes)))(index_size, checksum);
  if (index_size > std::min(size - kFooterBytes, 4 * kLimits.manifest_bytes)) return damaged;
  bytes = buffer.Get(index_size + kFooterBytes);
  RETURN_IF_ERROR(ReadAt(file, size - bytes.size(), bytes, path));
  if (Checksum(bytes.first(index_size)) != checksum) return damaged;

  DataIndex index;
  RETURN_IF_ERROR(Annotate(DecodeStored(AsText(bytes.first(index_size)), kIndexMagic, index.chunks,
                                        index.key.tenant, index.key.name, index.record),
                           path));
  return index;
}

MutableBytes DirectBuffer::Get(std::uint64_t size) {
  const std::uint64_t count = RoundUp(size, kPageBytes) / kPageBytes;
  if (pages_.size() < count) pages_.resize(count);
  return std::as_writable_bytes(std::span(pages_).first(count));
}

}  // namespace gpumemd::server
