#include "client/cpp/relocation.h"

#include <algorithm>
#include <optional>
#include <set>

#include "client/cpp/batch_runner.h"
#include "client/cpp/reference.h"
#include "client/cpp/requests.h"
#include "common/size.h"

namespace gpumemd::internal {
namespace {

// Storage in a larger block is alone there.
constexpr std::uint64_t kSharedBlockBytes = 2 * kMiB;

// A relocation, and where its bytes are now.
struct Displacement {
  // Whether the two keep their distance, and so whatever bytes they share.
  bool MovesWith(const Displacement& other) const {
    return source.block == other.source.block && shift() == other.shift();
  }
  std::uint64_t shift() const { return relocation.destination.offset - source.offset; }
  std::uint64_t end() const { return relocation.destination.offset + relocation.size; }

  Relocation relocation;
  Placement::Spot source;
};

// One for each tensor that is not empty. None if a buffer's tensors would have to part.
std::vector<Displacement> DisplacementsOfTensors(const Tensors& tensors, const Placement& expected,
                                                 const Placement& found) {
  std::vector<Displacement> all;
  std::map<std::size_t, std::size_t> first_of_buffer;
  auto tensor = tensors.begin();
  for (std::size_t i = 0; i < tensors.size(); ++i, ++tensor) {
    if (!found.spots[i]) continue;
    const TensorLayout& layout = tensor->second.layout;
    const auto lowest_byte = [&layout](Placement::Spot spot) {
      spot.offset -= layout.offset_bytes() - layout.begin_byte();
      return spot;
    };
    const std::size_t buffer = *found.buffer_of[i];
    all.push_back({{buffer, layout.begin_byte(), layout.end_byte() - layout.begin_byte(),
                    lowest_byte(*expected.spots[i])},
                   lowest_byte(*found.spots[i])});
    const Displacement& own = all.back();
    const Displacement& first = all[first_of_buffer.emplace(buffer, all.size() - 1).first->second];
    if (own.relocation.destination.block != first.relocation.destination.block ||
        !own.MovesWith(first)) {
      return {};
    }
  }
  return all;
}

// Whether different bytes would come to lie at one address. They are sorted by destination.
bool Collide(std::span<const Displacement> in_block) {
  const Displacement* furthest = &in_block.front();
  for (const Displacement& next : in_block) {
    if (next.relocation.destination.offset < furthest->end() && !next.MovesWith(*furthest)) {
      return true;
    }
    if (next.end() > furthest->end()) furthest = &next;
  }
  return false;
}

}  // namespace

std::map<std::size_t, std::uint64_t> WantedOffsets(const Placement& old, const BufferList& list) {
  if (old.buffer_of != list.buffer_of) return {};
  std::vector<std::size_t> buffers_in(old.blocks.size());
  for (const Placement::Spot& start : old.starts) ++buffers_in[start.block];
  std::map<std::size_t, std::uint64_t> wanted;
  for (std::size_t i = 0; i < old.starts.size(); ++i) {
    const auto [block, offset] = old.starts[i];
    if (buffers_in[block] == 1 && old.blocks[block].size_bytes() == kSharedBlockBytes &&
        offset + list.buffers[i].size() <= kSharedBlockBytes) {
      wanted.emplace(i, offset);
    }
  }
  return wanted;
}

std::vector<Relocation> PlanRelocations(const Tensors& tensors, const Placement& expected,
                                        const Placement& found) {
  std::vector<Displacement> all = DisplacementsOfTensors(tensors, expected, found);
  std::ranges::sort(all, {}, [](const Displacement& one) { return one.relocation.destination; });

  std::vector<Relocation> relocations;
  std::set<std::size_t> mapped_as_they_are;  // A block can take only one place.
  for (auto next = all.begin(); next != all.end();) {
    const std::size_t index = next->relocation.destination.block;
    const auto first = std::exchange(next, std::find_if(next, all.end(), [index](const auto& one) {
                                       return one.relocation.destination.block != index;
                                     }));
    const std::span<const Displacement> in_block(first, next);
    const v1::ExportedBlock& block = expected.blocks[index];
    const auto on_device = [&](const Displacement& one) {
      return DeviceOf(found.blocks[one.source.block]) == DeviceOf(block);
    };
    if (!std::ranges::all_of(in_block, on_device)) return {};

    const bool in_place =
        first->shift() == 0 &&
        found.blocks[first->source.block].size_bytes() == block.size_bytes() &&
        std::ranges::all_of(in_block, [&](const auto& one) { return one.MovesWith(*first); });
    if (in_place && mapped_as_they_are.insert(first->source.block).second) continue;
    if (block.size_bytes() != kSharedBlockBytes || Collide(in_block)) return {};
    for (const Displacement& one : in_block) relocations.push_back(one.relocation);
  }
  return relocations;
}

absl::Status Relocate(std::span<const Relocation> relocations, const Placement& expected,
                      BufferList& list) {
  const std::vector<Buffer> sources = list.buffers;
  const auto& connection = Access::ReferenceOf(sources.front())->connection();
  std::map<std::size_t, Buffer> blocks;
  std::vector<v1::Operation> copies;
  for (const auto& [buffer, source_offset, size, destination] : relocations) {
    auto block = blocks.find(destination.block);
    if (block == blocks.end()) {
      v1::AllocateRequest request = AllocateRequest(
          kSharedBlockBytes,
          {.device = DeviceOf(expected.blocks[destination.block]), .dedicated = true});
      request.set_staging(true);
      ASSIGN_OR_RETURN(const auto response, connection->Call<v1::AllocateResponse>(request));
      block = blocks.emplace(destination.block, AdoptBuffer(connection, response.buffer())).first;
    }
    *copies.emplace_back().mutable_copy() =
        CopyRequest(block->second.handle(), sources[buffer].handle(),
                    {.offset = destination.offset, .source_offset = source_offset, .size = size});
    list.buffers[buffer] = block->second;
    list.shifts[buffer] = destination.offset - source_offset;
  }
  return RunOperations(*connection, copies);
}

}  // namespace gpumemd::internal
