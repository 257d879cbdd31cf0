#include "server/device/vulkan/dispatch.h"

#include <algorithm>
#include <cstdlib>
#include <span>

namespace gpumemd::server::vulkan {
namespace {

// For the shaders that have no tiles.
constexpr std::uint32_t kWordsPerWorkgroup = 1024;
// With a shorter side, most of a tile would be empty.
constexpr std::int64_t kLeastTiledExtent = 16;

std::uint32_t CeilDivide(std::int64_t number, std::int64_t divisor) {
  return static_cast<std::uint32_t>((number + divisor - 1) / divisor);
}

// Puts the source's innermost axis second, unless tiles would not help.
bool ArrangeForTiles(Axes& axes) {
  const auto distance = [](const Axis& axis) {
    return std::pair(axis.from == 0, std::abs(axis.from));
  };
  auto* inner = std::ranges::min_element(axes, {}, distance);
  if (inner == axes.begin() || axes.front().from == 0 ||
      std::min(inner->extent, axes.front().extent) < kLeastTiledExtent) {
    return false;
  }
  std::rotate(axes.begin() + 1, inner, inner + 1);
  return true;
}

// Whether each end's rows are contiguous, and made of whole words of 4 bytes.
bool HasRowsOfWholeWords(const StridedCopy& copy, const Axes& axes, std::int64_t element_bytes) {
  std::uint64_t bits = copy.to().offset | copy.from().offset | axes[0].from | axes[1].to |
                       ((axes[0].extent | axes[1].extent) * element_bytes);
  for (const Axis& axis : std::span(axes).subspan(2)) bits |= axis.to | axis.from;
  return axes[0].to == element_bytes && axes[1].from == element_bytes && bits % 4 == 0;
}

// The dispatch of a shader that writes one run of bytes.
Dispatch ForRun(Shader shader, std::uint64_t to, std::uint64_t from, std::uint64_t size) {
  constexpr std::uint32_t kWordBytes = 16;
  return {{shader, kWordBytes},
          CeilDivide(static_cast<std::int64_t>(to + size),
                     std::int64_t{kWordBytes} * kWordsPerWorkgroup),
          {static_cast<std::uint32_t>(to), static_cast<std::uint32_t>(from),
           static_cast<std::uint32_t>(size)}};
}

}  // namespace

Dispatch Dispatch::ForFill(std::uint64_t offset, std::uint64_t size, std::uint32_t pattern) {
  return ForRun(Shader::kFill, offset, pattern, size);
}

Dispatch Dispatch::ForCopy(const StridedCopy& copy, std::uint64_t to_window,
                           std::uint64_t from_window) {
  const std::uint64_t to = copy.to().offset - to_window;
  const std::uint64_t from = copy.from().offset - from_window;
  if (copy.contiguous()) return ForRun(Shader::kContiguous, to, from, copy.bytes());

  Axes axes = copy.WordAxes();
  Dispatch dispatch{{Shader::kDirect, static_cast<std::uint32_t>(copy.word_bytes())}};
  auto& [variant, workgroups, arguments] = dispatch;
  if (ArrangeForTiles(axes)) {
    variant.shader = Shader::kTiled;
    if (variant.word_bytes < 4 && HasRowsOfWholeWords(copy, axes, variant.word_bytes)) {
      variant = {Shader::kTiled, 4, 4 / variant.word_bytes};
      axes[0].to = axes[1].from = 4;
    }
    arguments.count =
        CeilDivide(axes[0].extent, variant.side()) * CeilDivide(axes[1].extent, variant.side());
    for (const Axis& axis : std::span(axes).subspan(2)) arguments.count *= axis.extent;
    workgroups = arguments.count;
  } else {
    arguments.count = copy.bytes() / variant.word_bytes;
    workgroups = CeilDivide(arguments.count, kWordsPerWorkgroup);
  }

  const auto in_words = [word = std::int64_t{variant.word_bytes}](auto bytes) {
    return static_cast<std::uint32_t>(static_cast<std::int64_t>(bytes) / word);
  };
  arguments.to = in_words(to);
  arguments.from = in_words(from);
  for (const Axis& axis : axes) {
    arguments.axes.at(arguments.rank++) = {static_cast<std::uint32_t>(axis.extent),
                                           in_words(axis.to), in_words(axis.from)};
  }
  return dispatch;
}

}  // namespace gpumemd::server::vulkan
