// A patch that passes the check stays inside its chunk, and one that is made gives the later chunk.

#include "server/device/cpu/patch.h"

#include <vector>

#include "tests/fuzz/fuzz.h"

namespace gpumemd {
namespace {

// Two bytes give the chunk's size, and the rest is the patch.
void Fuzz(std::string_view input) {
  const std::size_t tiles = TakeBelow(input, 4);
  const std::vector<std::byte> earlier((tiles * patch::kTileBytes) + TakeBelow(input, 8));
  const Bytes given = std::as_bytes(std::span(input));
  if (!patch::IsWellFormed(given, earlier.size())) return;
  std::vector<std::byte> later = earlier;
  patch::Apply(given, later);

  const std::string made = patch::Make(earlier, later, SIZE_MAX).value();
  Require(made.size() <= given.size() &&
          patch::IsWellFormed(std::as_bytes(std::span(made)), later.size()));
  std::vector<std::byte> again = earlier;
  patch::Apply(std::as_bytes(std::span(made)), again);
  Require(again == later);
}

}  // namespace
}  // namespace gpumemd

FUZZ_TARGET(gpumemd::Fuzz)
