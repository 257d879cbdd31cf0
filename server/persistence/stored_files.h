// The two kinds of file in the state folder. docs/formats.md specifies them, and every later
// release must go on reading them.
//
// A name has one record file, STEM.bundle, whose replacement is what commits a change. It refers to
// at most one data file, STEM.NUMBER.data, which never changes.

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/catalogue/bundle_table.h"
#include "server/persistence/state_folder.h"

namespace gpumemd::server {

inline constexpr std::string_view kRecordSuffix = ".bundle";
inline constexpr std::string_view kDataSuffix = ".data";

// The STEM of a name's files. It begins with the tenant and the name, for people to read, and ends
// with their checksum. It has no dot.
std::string StemOf(const BundleTable::Key& key);

struct RecordFile {
  std::string Encode() const;
  // kBadFile if it is damaged, and kUnsupported if it is of a later release.
  static absl::StatusOr<RecordFile> Decode(std::string_view bytes);

  BundleTable::Key key;
  std::string record;  // An encoded Record.
  // As in DiskCopy. Without a file, the bundle's source has the only copy.
  std::string data_file = {};
  std::uint64_t data_size = 0;
  std::uint64_t data_checksum = 0;
};

// What a data file has after its chunks.
struct DataIndex {
  // The index with its padding and the footer, which end the file.
  std::string Encode(std::uint64_t& checksum) const;
  // Reads the index of a data file. Errors are as for RecordFile::Decode.
  static absl::StatusOr<DataIndex> Read(const UniqueFd& file, std::string_view path,
                                        std::uint64_t& size, std::uint64_t& checksum);

  std::vector<Chunk> chunks;
  // From these a damaged record file is made again. The record is empty if the data was written
  // before its version was known.
  BundleTable::Key key;
  std::string record;
};

// Memory for direct reads and writes.
class DirectBuffer {
 public:
  // `size` is rounded up. What an earlier call returned is then invalid.
  MutableBytes Get(std::uint64_t size);

 private:
  struct alignas(StateFolder::kDirectBytes) Page {
    std::byte bytes[StateFolder::kDirectBytes];
  };

  std::vector<Page> pages_;
};

}  // namespace gpumemd::server
