#include "server/device/cuda/kernels/launch.h"

#include <bit>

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

Launch DirectLaunch(const StridedCopy& copy, int word_bytes, const Axes& axes) {
  DirectArguments arguments{.to = std::bit_cast<std::uint64_t>(copy.to()),
                            .from = std::bit_cast<std::uint64_t>(copy.from()),
                            .words = static_cast<std::uint32_t>(copy.bytes() / word_bytes)};
  for (const Axis& axis : axes) arguments.radix.Add({Divisor(axis.extent), axis.to, axis.from});
  constexpr std::uint32_t kBlockWords = kThreads * DirectArguments::kWordsPerThread;
  return {word_bytes, (arguments.words + kBlockWords - 1) / kBlockWords, 0, arguments};
}

}  // namespace

int WordBytes(const StridedCopy& copy) {
  std::uint64_t bits = kChunkBytes | copy.run_bytes() | std::bit_cast<std::uint64_t>(copy.to()) |
                       std::bit_cast<std::uint64_t>(copy.from());
  for (std::size_t i = 1; i < copy.axes().size(); ++i) {
    bits |= copy.axes()[i].to | copy.axes()[i].from;
  }
  return 1 << std::countr_zero(bits);
}

Launch ChooseLaunch(const StridedCopy& copy) {
  const int word_bytes = WordBytes(copy);
  Axes axes = copy.axes();
  axes.front() = {copy.run_bytes() / word_bytes, word_bytes, word_bytes};
  if (axes.front().extent == 1) axes.erase(axes.begin());
  return TilesHelp(copy, word_bytes) ? TiledLaunch(copy, word_bytes, axes)
                                     : DirectLaunch(copy, word_bytes, axes);
}

}  // namespace gpumemd::kernels
