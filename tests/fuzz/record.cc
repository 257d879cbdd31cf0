// A record that decodes refers only to what it has, and is the same once encoded again.

#include "server/persistence/record.h"

#include "tests/fuzz/fuzz.h"

namespace gpumemd::server {
namespace {

void RequireInside(const auto& wholes, std::uint64_t index, std::uint64_t offset,
                   std::uint64_t size) {
  Require(index < wholes.size());
  Require(offset <= wholes[index].size && size <= wholes[index].size - offset);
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

  const std::string encoded = record->Encode();
  const Record again = Record::Decode(encoded).value();
  Require(again.Encode() == encoded && again.version == record->version);
  Require(again.manifest->metadata == manifest.metadata);
  Require(again.manifest->tensors == manifest.tensors);
}

}  // namespace
}  // namespace gpumemd::server

FUZZ_TARGET(gpumemd::server::Fuzz)
