#include "server/device/cpu/strided.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <span>
#include <system_error>
#include <thread>
#include <vector>

#include "common/size.h"

#include "server/log/log.h"

namespace gpumemd::server {
namespace {

// What a thread takes at a time, and the least that is worth starting one for.
constexpr std::int64_t kTaskBytes = 1 * kMiB;
// Both ends of a block stay in the first-level cache.
constexpr std::int64_t kCacheBlockBytes = 8 * kKiB;
// Runs of this length use their cache lines whole, in any order.
constexpr std::int64_t kLongRunBytes = 256;

// Cutting this axis again and again leaves blocks whose runs are equally long at both ends.
std::size_t Widest(const Axes& axes) {
  const auto width = [](const Axis& axis) {
    const std::int64_t nearer = axis.from == 0 ? axis.to : std::min(axis.to, std::abs(axis.from));
    return (axis.extent - 1) * nearer;
  };
  return std::ranges::max_element(axes, {}, width) - axes.begin();
}

// `axes` are innermost first, and at least one. kRunBytes is `run_bytes`, or 0 for any length.
template <std::size_t kRunBytes>
void Loop(std::byte* to, const std::byte* from, std::size_t run_bytes, std::span<const Axis> axes) {
  const Axis axis = axes.back();
  if (axes.size() > 1) {
    for (std::int64_t i = 0; i < axis.extent; ++i) {
      Loop<kRunBytes>(to + (i * axis.to), from + (i * axis.from), run_bytes,
                      axes.first(axes.size() - 1));
    }
    return;
  }
#pragma GCC unroll 4
  for (std::int64_t i = 0; i < axis.extent; ++i) {
    std::memcpy(to + (i * axis.to), from + (i * axis.from), kRunBytes != 0 ? kRunBytes : run_bytes);
  }
}

auto LoopFor(std::int64_t run_bytes) {
  switch (run_bytes) {
    case 1:
      return Loop<1>;
    case 2:
      return Loop<2>;
    case 3:
      return Loop<3>;
    case 4:
      return Loop<4>;
    case 8:
      return Loop<8>;
    case 16:
      return Loop<16>;
    default:
      return Loop<0>;
  }
}

absl::Status CopyBlock(const StridedCopy& block) {
  if (block.contiguous()) {
    std::memcpy(block.to().host(), block.from().host(), block.bytes());
    return absl::OkStatus();
  }
  Axes loops(block.axes().begin() + 1, block.axes().end());
  // A narrow mode, such as RGB, would spend its time entering and leaving the inner loop.
  if (loops.front().extent < 8) {
    std::iter_swap(loops.begin(), std::ranges::max_element(loops, {}, &Axis::extent));
  }
  LoopFor(block.run_bytes())(block.to().host(), block.from().host(), block.run_bytes(), loops);
  return absl::OkStatus();
}

void CopyTask(const StridedCopy& task) {
  const std::int64_t block_bytes = task.run_bytes() < kLongRunBytes ? kCacheBlockBytes : kTaskBytes;
  task.Split(block_bytes, Widest, CopyBlock).IgnoreError();
}

}  // namespace

void CopyOnCpu(const StridedCopy& copy, unsigned max_threads) {
  // Every thread walks all tasks, and does those whose number it has drawn.
  std::atomic<std::int64_t> next = 0;
  const auto work = [&] {
    std::int64_t drawn = next++;
    std::int64_t number = 0;
    const auto visit = [&](const StridedCopy& task) {
      if (number++ == drawn) {
        CopyTask(task);
        drawn = next++;
      }
      return absl::OkStatus();
    };
    copy.Split(kTaskBytes, Widest, visit).IgnoreError();
  };
  std::vector<std::jthread> helpers;
  const std::int64_t threads = std::min<std::int64_t>(max_threads, copy.bytes() / kTaskBytes);
  try {
    for (std::int64_t i = 1; i < threads; ++i) helpers.emplace_back(work);
  } catch (const std::system_error& error) {
    Log(Level::kWarning, "cannot start a thread, so a copy is slower: {}", error.what());
  }
  work();
}

}  // namespace gpumemd::server
