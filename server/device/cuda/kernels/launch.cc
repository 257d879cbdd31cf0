#include "server/device/cuda/kernels/launch.h"

#include "server/device/cuda/kernels/tiling.h"

namespace gpumemd::kernels {
namespace {

using server::Axes;
using server::Axis;
using server::StridedCopy;

// Below this, a launch takes its fixed time whatever the kernel.
constexpr std::int64_t kMinTiledBytes = 4096;
// Runs of this length, in the widest words, are as fast without tiles.
constexpr std::int64_t kLongRunBytes = 128;

// The length of the destination's contiguous stretches.
std::int64_t DestinationRunBytes(const StridedCopy& copy) {
  std::int64_t bytes = 1;
  for (const Axis& axis : copy.axes()) {
    if (axis.to == bytes) bytes *= axis.extent;
  }
  return bytes;
}

bool TilesHelp(const StridedCopy& copy, int word_bytes) {
  if (copy.bytes() < kMinTiledBytes || DestinationRunBytes(copy) < kChunkBytes) return false;
  return word_bytes < static_cast<int>(kChunkBytes) || copy.run_bytes() < kLongRunBytes;
}

Launch DirectLaunch(const StridedCopy& copy, Pointers pointers, int word_bytes, const Axes& axes) {
  DirectArguments arguments{.to = pointers.to,
                            .from = pointers.from,
                            .words = static_cast<std::uint32_t>(copy.bytes() / word_bytes)};
  for (const Axis& axis : axes) arguments.radix.Add({Divisor(axis.extent), axis.to, axis.from});
  constexpr std::uint32_t kBlockWords = kThreads * DirectArguments::kWordsPerThread;
  return {word_bytes, (arguments.words + kBlockWords - 1) / kBlockWords, 0, arguments};
}

}  // namespace

Launch ChooseLaunch(const StridedCopy& copy, Pointers pointers) {
  const int word_bytes = copy.word_bytes();
  const Axes axes = copy.WordAxes();
  return TilesHelp(copy, word_bytes) ? TiledLaunch(pointers, word_bytes, axes)
                                     : DirectLaunch(copy, pointers, word_bytes, axes);
}

}  // namespace gpumemd::kernels
