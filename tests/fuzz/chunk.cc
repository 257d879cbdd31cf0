// A message splits alike however it was cut on its way, and what is framed comes back.

#include "common/chunk.h"

#include <optional>

#include "tests/fuzz/fuzz.h"

namespace gpumemd {
namespace {

constexpr int kField = 2;

// The payload and the other fields, from pieces as long as `cuts` says in turn.
std::optional<std::pair<std::string, std::string>> Split(std::string_view message,
                                                         std::string_view cuts) {
  // Each piece is an allocation of its own, so that reading past one is caught.
  std::vector<std::vector<char>> owners;
  while (!message.empty()) {
    const auto piece = message.substr(0, cuts.empty() ? message.size() : TakeBelow(cuts, 8));
    owners.emplace_back(piece.begin(), piece.end());
    message.remove_prefix(piece.size());
  }
  std::vector<Bytes> pieces;
  for (const auto& owner : owners) pieces.push_back(std::as_bytes(std::span(owner)));
  const auto chunk = SplitChunk(pieces, kField);
  if (!chunk.ok()) return std::nullopt;
  std::string payload;
  for (const Bytes part : chunk->payload) {
    payload.append(reinterpret_cast<const char*>(part.data()), part.size());
  }
  Require(payload.size() == chunk->payload_size);
  return std::pair(payload, chunk->other_fields);
}

// The first line has the cuts, and the rest is the message.
void Fuzz(std::string_view input) {
  const std::string_view cuts = TakeLine(input);
  const auto whole = Split(input, "");
  Require(Split(input, cuts) == whole);

  const std::string others = whole ? whole->second : "";
  const std::string framed = PayloadPrefix(kField, input.size()) + std::string(input);
  Require(Split(others + framed, cuts) == std::pair(std::string(input), others));
  Require(!Split(others + framed.substr(0, framed.size() - 1), cuts));
}

}  // namespace
}  // namespace gpumemd

FUZZ_TARGET(gpumemd::Fuzz)
