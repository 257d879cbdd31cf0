// Whatever is accepted has its tensors after the header, apart from each other.

#include "common/format/gguf.h"

#include "tests/fuzz/files.h"

namespace gpumemd::format {

void Fuzz(std::string_view input) {
  const auto header = ReadGgufHeader(Memory(std::string(input)));
  if (!Accepted(header.status())) return;
  std::uint64_t end = header->size_bytes;
  Require(end % GgufAlignment(*header) == 0);
  for (const auto& [name, layout] : header->tensors) {
    Require(IsUtf8(name) && layout.begin_byte() >= end);
    end = layout.end_byte();
  }
  for (const auto& [key, value] : header->metadata) Require(IsUtf8(key) && IsUtf8(value));
  const auto names = GgufSplitNames("m-00001-of-00002.gguf", *header);
  if (Accepted(names.status())) Require(names->size() <= 2);
}

}  // namespace gpumemd::format

FUZZ_TARGET(gpumemd::format::Fuzz)
