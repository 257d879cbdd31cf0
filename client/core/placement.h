// Where tensors lie in blocks, and whether another version of them can take the same addresses.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/core/export.h"
#include "gpumemd/strided_layout.h"

namespace gpumemd::core {

// A tensor that is to be mapped. An empty one needs no handle.
struct TensorRef {
  std::string name;
  const char* handle;
  StridedLayout layout;
};

struct PlacedTensor {
  std::string name;
  StridedLayout layout;
  // Which of the mapping's blocks it is in, if it is not empty, and where its lowest byte is there.
  std::optional<std::size_t> block;
  std::uint64_t begin = 0;
};

// A range of one buffer whose tensors all move by the same distance in a remap.
struct Piece {
  const char* handle;
  WantedPlace place;
  const PlacedTensor* first_tensor;
};

// Groups `tensors` into the pieces that put them where `placed` are, sorted by block. Fails with
// Reason::kLayoutMismatch unless the two agree in names, dtypes, shapes and strides.
StatusOr<std::vector<Piece>> CutIntoPieces(std::span<const TensorRef> tensors,
                                           std::span<const PlacedTensor> placed,
                                           std::span<const ExportedBlock> blocks);

// Fails with Reason::kLayoutMismatch unless the blocks `wanted` and `found` are on the same device.
Status ExpectOnDevice(const Piece& piece, const ExportedBlock& wanted, const ExportedBlock& found);

// Fails with Reason::kLayoutMismatch unless the piece, which the daemon has at `offset` in `found`,
// lies there exactly as it should in `wanted`. `apart` says that the previous piece of `wanted` was
// found in another block, which is a mismatch too.
Status ExpectInPlace(const Piece& piece, const ExportedBlock& wanted, const ExportedBlock& found,
                     std::uint64_t offset, bool apart);

}  // namespace gpumemd::core
