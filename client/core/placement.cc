#include "client/core/placement.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_map>

namespace gpumemd::core {
namespace {

Status Mismatch(std::string_view tensor, std::string_view difference) {
  return Error(Reason::kLayoutMismatch, "tensor {} {}", Quote(tensor), difference);
}

Status CompareLayouts(const PlacedTensor& placed, const StridedLayout& found) {
  const StridedLayout& old = placed.layout;
  if (found.dtype() != old.dtype()) {
    return Mismatch(placed.name,
                    Format("is {}, not {}", DtypeName(found.dtype()), DtypeName(old.dtype())));
  }
  if (found.shape() != old.shape()) {
    return Mismatch(placed.name,
                    Format("has shape [{}], not [{}]", Join(found.shape()), Join(old.shape())));
  }
  if (found.strides() == old.strides()) return OkStatus();
  return Mismatch(placed.name,
                  Format("has strides [{}], not [{}]", Join(found.strides()), Join(old.strides())));
}

// A name for the block's device that every daemon of the host understands alike.
const std::string& DeviceOf(const ExportedBlock& block) {
  return block.on_host() ? block.device : block.device_uuid;
}

// Widens a piece to hold the bytes of `other` too.
void Cover(WantedPlace& place, const WantedPlace& other) {
  const std::uint64_t end =
      std::max(place.offset_bytes + place.size_bytes, other.offset_bytes + other.size_bytes);
  place.offset_bytes = std::min(place.offset_bytes, other.offset_bytes);
  place.block_offset_bytes = std::min(place.block_offset_bytes, other.block_offset_bytes);
  place.size_bytes = end - place.offset_bytes;
}

}  // namespace

StatusOr<std::vector<Piece>> CutIntoPieces(std::span<const TensorRef> tensors,
                                           std::span<const PlacedTensor> placed,
                                           std::span<const ExportedBlock> blocks) {
  std::unordered_map<std::string_view, const TensorRef*> unmatched(tensors.size());
  for (const TensorRef& tensor : tensors) unmatched.emplace(tensor.name, &tensor);

  // By block, handle, and how far the bytes move.
  std::map<std::tuple<std::size_t, std::string_view, std::uint64_t>, std::size_t> indices;
  std::vector<Piece> pieces;
  for (const PlacedTensor& old : placed) {
    const auto match = unmatched.extract(old.name);
    if (!match) return Mismatch(old.name, "is missing");
    const auto& [name, handle, layout] = *match.mapped();
    RETURN_IF_ERROR(CompareLayouts(old, layout));
    if (!old.block) continue;
    const WantedPlace place{.offset_bytes = layout.begin_byte(),
                            .size_bytes = layout.end_byte() - layout.begin_byte(),
                            .block = static_cast<std::uint32_t>(*old.block),
                            .block_size_bytes = blocks[*old.block].size_bytes,
                            .block_offset_bytes = old.begin};
    const auto [entry, is_new] =
        indices.try_emplace({*old.block, handle, old.begin - layout.begin_byte()}, pieces.size());
    if (is_new) pieces.push_back({handle, place, &old});
    Cover(pieces[entry->second].place, place);
  }
  for (const TensorRef& tensor : tensors) {
    if (unmatched.contains(tensor.name)) return Mismatch(tensor.name, "is not in the mapping");
  }
  std::ranges::stable_sort(pieces, {}, [](const Piece& piece) { return piece.place.block; });
  return pieces;
}

Status ExpectOnDevice(const Piece& piece, const ExportedBlock& wanted, const ExportedBlock& found) {
  if (DeviceOf(found) == DeviceOf(wanted)) return OkStatus();
  const bool same_id = found.device == wanted.device;
  return Mismatch(
      piece.first_tensor->name,
      Format("is on {}, not {}; if the bundle was moved, move it back first",
             same_id ? DeviceOf(found) : found.device, same_id ? DeviceOf(wanted) : wanted.device));
}

Status ExpectInPlace(const Piece& piece, const ExportedBlock& wanted, const ExportedBlock& found,
                     std::uint64_t offset, bool apart) {
  const PlacedTensor& tensor = *piece.first_tensor;
  const std::uint64_t begin = tensor.begin - piece.place.block_offset_bytes + offset;
  if (begin == tensor.begin && found.size_bytes == wanted.size_bytes && !apart) return OkStatus();
  return Mismatch(
      tensor.name,
      Format("is at byte {} of {} block of {}, not at byte {} of one of {}; versions fit "
             "each other if they were loaded from like files, or published alike",
             begin, apart ? "another" : "a", found.size_bytes, tensor.begin, wanted.size_bytes));
}

}  // namespace gpumemd::core
