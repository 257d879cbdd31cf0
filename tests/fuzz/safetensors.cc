// Whatever is accepted is recognised, fills its file, and reads the same once it is written again.

#include "common/format/safetensors.h"

#include "common/format/file_kind.h"
#include "tests/fuzz/files.h"

namespace gpumemd::format {
namespace {

void Check(const Memory& file) {
  const auto kind = KindOf(file);
  Accepted(kind.status());
  const auto header = ReadSafetensorsHeader(file);
  if (!Accepted(header.status())) return;
  Require(kind.ok() && *kind == FileKind::kSafetensors);
  RequireFilled(*header, file);

  const std::string written = MakeSafetensorsHeader(header->tensors, header->metadata).value();
  const std::string data(file.size() - header->size_bytes, '\0');
  const Header again = ReadSafetensorsHeader(Memory(written + data)).value();
  Require(again.metadata == header->metadata);
  Require(std::ranges::equal(again.tensors, header->tensors, [](const auto& a, const auto& b) {
    return a.name == b.name && a.layout.dtype() == b.layout.dtype() &&
           a.layout.shape() == b.layout.shape();
  }));
}

}  // namespace

void Fuzz(std::string_view input) {
  Check(Memory(std::string(input)));
  Check(Memory(WithLength(input, 8)));
}

}  // namespace gpumemd::format

FUZZ_TARGET(gpumemd::format::Fuzz)
