// The kernel that moves each word straight from source to destination, in the destination's order.
// It suits copies whose runs are long and aligned, and takes those that tiles cannot help.

#pragma once

#include "server/device/cuda/kernels/arguments.h"

namespace gpumemd::kernels {

template <typename Word, typename Block>
GPUMEMD_KERNEL_CODE void CopyDirect(const DirectArguments& arguments, Block& block) {
  constexpr std::uint32_t kWords = DirectArguments::kWordsPerThread;
  block.EachThread([&](std::uint32_t thread) {
    const std::uint32_t first = (block.index() * kThreads * kWords) + thread;
    std::uint32_t index[kWords];
    std::uint64_t to[kWords];
    std::uint64_t from[kWords];
    GPUMEMD_UNROLL
    for (std::uint32_t i = 0; i < kWords; ++i) {
      index[i] = first + (i * kThreads);
      to[i] = arguments.to;
      from[i] = arguments.from;
    }
    GPUMEMD_NO_UNROLL
    for (std::uint32_t d = 0; d < arguments.radix.size; ++d) {
      const DirectArguments::Digit& digit = arguments.radix.digits[d];
      GPUMEMD_UNROLL
      for (std::uint32_t i = 0; i < kWords; ++i) {
        const std::uint32_t position = digit.extent.TakeDigit(index[i]);
        to[i] += position * digit.to;
        from[i] += position * digit.from;
      }
    }
    // An index past the end has wrapped around, and so is safe to read.
    Word words[kWords];
    GPUMEMD_UNROLL
    for (std::uint32_t i = 0; i < kWords; ++i) words[i] = block.template Load<Word>(from[i]);
    GPUMEMD_UNROLL
    for (std::uint32_t i = 0; i < kWords; ++i) {
      if (first + (i * kThreads) < arguments.words) block.Store(to[i], words[i]);
    }
  });
}

}  // namespace gpumemd::kernels
