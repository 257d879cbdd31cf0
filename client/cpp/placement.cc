#include "client/cpp/placement.h"

#include <fmt/format.h>

#include "absl/container/flat_hash_map.h"
#include "client/cpp/reference.h"
#include "common/status.h"

namespace gpumemd::internal {
namespace {

absl::Status Mismatch(std::string_view tensor, std::string_view difference) {
  return Error(Reason::kLayoutMismatch, "tensor {} {}", Quote(tensor), difference);
}

}  // namespace

absl::StatusOr<BufferList> BufferList::Of(const Tensors& tensors) {
  BufferList list;
  absl::flat_hash_map<const Reference*, std::size_t> indices;
  for (const auto& [name, tensor] : tensors) {
    std::optional<std::size_t>& index = list.buffer_of.emplace_back();
    if (tensor.layout.size_bytes() == 0) continue;
    const auto [entry, is_new] =
        indices.try_emplace(Access::ReferenceOf(tensor.buffer).get(), list.buffers.size());
    index = entry->second;
    if (!is_new) continue;
    RETURN_IF_ERROR(CheckUsable(tensor.buffer));
    list.buffers.push_back(tensor.buffer);
  }
  list.shifts.resize(list.buffers.size());
  return list;
}

std::vector<std::string> BufferList::Handles() const {
  std::vector<std::string> handles;
  handles.reserve(buffers.size());
  for (const Buffer& buffer : buffers) handles.push_back(buffer.handle());
  return handles;
}

// Daemons may number their GPUs differently.
const std::string& DeviceOf(const v1::ExportedBlock& block) {
  return block.device().starts_with("cpu") ? block.device() : block.device_uuid();
}

absl::Status CompareLayouts(const MappedTensors& expected, const Tensors& found) {
  auto old = expected.begin();
  for (const auto& [name, tensor] : found) {
    if (old == expected.end() || name < old->first) return Mismatch(name, "is not in the mapping");
    if (name > old->first) break;
    const MappedTensor& mapped = (old++)->second;
    const TensorLayout& layout = tensor.layout;
    if (layout.dtype() != mapped.dtype) {
      return Mismatch(
          name, fmt::format("is {}, not {}", DtypeName(layout.dtype()), DtypeName(mapped.dtype)));
    }
    if (layout.shape() != mapped.shape) {
      return Mismatch(name, fmt::format("has shape [{}], not [{}]", fmt::join(layout.shape(), ", "),
                                        fmt::join(mapped.shape, ", ")));
    }
    if (layout.strides() != mapped.strides) {
      return Mismatch(name,
                      fmt::format("has strides [{}], not [{}]", fmt::join(layout.strides(), ", "),
                                  fmt::join(mapped.strides, ", ")));
    }
  }
  return old == expected.end() ? absl::OkStatus() : Mismatch(old->first, "is missing");
}

absl::Status ComparePlacements(const MappedTensors& tensors, const Placement& expected,
                               const Placement& found) {
  auto tensor = tensors.begin();
  for (std::size_t i = 0; i < tensors.size(); ++i, ++tensor) {
    if (!found.spots[i]) continue;
    const Placement::Spot& spot = *found.spots[i];
    const Placement::Spot& old_spot = *expected.spots[i];
    const v1::ExportedBlock& block = found.blocks[spot.block];
    const v1::ExportedBlock& old_block = expected.blocks[old_spot.block];
    if (DeviceOf(block) != DeviceOf(old_block)) {
      const bool same_id = block.device() == old_block.device();
      return Mismatch(tensor->first,
                      fmt::format("is on {}, not {}", same_id ? DeviceOf(block) : block.device(),
                                  same_id ? DeviceOf(old_block) : old_block.device()));
    }
    if (spot != old_spot || block.size_bytes() != old_block.size_bytes()) {
      return Mismatch(
          tensor->first,
          fmt::format("is at byte {} of {} in block {}, not at byte {} of {} in block {}; divide "
                      "each version among its buffers alike",
                      spot.offset, block.size_bytes(), spot.block, old_spot.offset,
                      old_block.size_bytes(), old_spot.block));
    }
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::internal
