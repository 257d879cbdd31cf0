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

// The bytes of one buffer that hold tensors which keep their distances from each other.
struct Piece {
  const char* handle;
  WantedPlace place;
  const PlacedTensor* first_tensor;
};

// What `tensors` must be cut into to lie as `placed` do, sorted by block. Fails with
// Reason::kLayoutMismatch unless the two agree in names, dtypes, shapes and strides.
StatusOr<std::vector<Piece>> CutIntoPieces(std::span<const TensorRef> tensors,
                                           std::span<const PlacedTensor> placed,
                                           std::span<const ExportedBlock> blocks);

// Fails with Reason::kLayoutMismatch unless the block in which a piece was `found` is on the device
// of the one in which it is `wanted`.
Status ExpectOnDevice(const Piece& piece, const ExportedBlock& wanted, const ExportedBlock& found);

// Fails with Reason::kLayoutMismatch unless a piece that is wanted in the block `wanted` lies alike
// at `offset` in `found`. That must be the block of the other such pieces, or else it is `apart`.
Status ExpectInPlace(const Piece& piece, const ExportedBlock& wanted, const ExportedBlock& found,
                     std::uint64_t offset, bool apart);

}  // namespace gpumemd::core
