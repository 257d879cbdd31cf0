// Whatever is accepted is recognised, and takes each tensor from one shard.

#include "common/format/shard_index.h"

#include "common/format/file_kind.h"
#include "tests/fuzz/files.h"

namespace gpumemd::format {

void Fuzz(std::string_view input) {
  const Memory file{std::string(input)};
  const auto index = ReadShardIndex(file);
  if (!Accepted(index.status())) return;
  Require(KindOf(file).value() == FileKind::kShardIndex);
  std::set<std::string> seen;
  for (const auto& [shard, tensors] : *index) {
    Require(!tensors.empty());
    for (const std::string& tensor : tensors) Require(seen.insert(tensor).second);
  }
}

}  // namespace gpumemd::format

FUZZ_TARGET(gpumemd::format::Fuzz)
