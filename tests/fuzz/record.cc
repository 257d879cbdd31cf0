// A record that decodes refers only to what it has, and is the same once encoded again.

#include "server/persistence/record.h"

#include "server/peers/description.h"
#include "server/tiers/chunks.h"
#include "tests/fuzz/engine.h"

namespace gpumemd::server {
namespace {

void RequireInside(const auto& wholes, std::uint64_t index, std::uint64_t offset,
                   std::uint64_t size) {
  Require(index < wholes.size());
  Require(offset <= wholes[index].size && size <= wholes[index].size - offset);
}

// As another daemon's description, it gives chunks that lie apart in their blocks.
void RequireSoundCopy(std::string_view input, std::size_t buffers) {
  const auto copy =
      PlanCopy({"", std::string(input), {buffers, "cpu:1"}}, SharedEngine().pools(), "", kLimits);
  const auto is_huge = [](const Footprint::Block& block) { return block.size > kGiB; };
  if (!copy.ok() || std::ranges::any_of(copy->footprint->blocks, is_huge)) return;
  std::pair<std::uint64_t, std::uint64_t> end;
  for (const Chunk& chunk : PlanChunks(*copy)) {
    RequireInside(copy->footprint->blocks, chunk.block, chunk.offset, chunk.size);
    Require(std::exchange(end, {chunk.block, chunk.offset + chunk.size}) <=
            std::pair(chunk.block, chunk.offset));
  }
}

void Fuzz(std::string_view input) {
  const auto record = Record::Decode(input);
  if (!record.ok()) return;
  for (const auto& [place, block, offset, size] : record->storages) {
    if (size > 0) RequireInside(record->blocks, block, offset, size);
  }
  for (const auto& [storage, offset, size, home] : record->buffers) {
    RequireInside(record->storages, storage, offset, size);
  }
  const Manifest& manifest = *record->manifest;
  for (const auto& [name, buffer, layout, is_file] : manifest.tensors) {
    RequireInside(record->buffers, buffer, layout.begin_byte(),
                  layout.end_byte() - layout.begin_byte());
  }
  RequireSoundCopy(input, record->buffers.size());

  const std::string encoded = record->Encode();
  const Record again = Record::Decode(encoded).value();
  Require(again.Encode() == encoded && again.version == record->version);
  Require(again.manifest->metadata == manifest.metadata);
  Require(again.manifest->tensors == manifest.tensors);
}

}  // namespace
}  // namespace gpumemd::server

FUZZ_TARGET(gpumemd::server::Fuzz)
