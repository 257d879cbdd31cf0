// Whatever is accepted fills its file, and reads the same once it is written again.

#include "common/format/npy.h"

#include "tests/fuzz/files.h"

namespace gpumemd::format {
namespace {

void Check(const std::string& after_magic) {
  const Memory file(std::string(kNpyMagic) + after_magic);
  const auto header = ReadNpyHeader(file);
  if (!Accepted(header.status())) return;
  RequireFilled(*header, file);
  const StridedLayout& layout = header->tensors.at(0).layout;
  Require(DtypeBits(layout.dtype()) % (8 * header->swap_bytes) == 0);

  const std::string written = MakeNpyHeader(layout).value();
  const Header again =
      ReadNpyHeader(Memory(written + std::string(layout.size_bytes(), '\0'))).value();
  Require(again.tensors.at(0).layout.dtype() == layout.dtype());
  Require(again.tensors.at(0).layout.shape() == layout.shape());
}

}  // namespace

void Fuzz(std::string_view input) {
  Check(std::string(input));
  Check(std::string{1, 0} + WithLength(input, 2));
  Check(std::string{3, 0} + WithLength(input, 4));
}

}  // namespace gpumemd::format

FUZZ_TARGET(gpumemd::format::Fuzz)
