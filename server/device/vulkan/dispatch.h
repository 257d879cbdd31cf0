// The choice of a shader and its arguments.

#pragma once

#include <array>
#include <cstdint>

#include "server/device/strided_copy.h"

namespace gpumemd::server::vulkan {

enum class Shader : std::uint8_t { kFill, kContiguous, kDirect, kTiled };

// A shader and its specialization constants.
struct Variant {
  // The side of a tile, in elements.
  std::uint32_t side() const { return word_bytes > 4 ? 32 : 64 * (elements_per_word > 2 ? 2 : 1); }
  bool operator==(const Variant&) const = default;

  Shader shader;
  std::uint32_t word_bytes;
  std::uint32_t elements_per_word = 1;
};

// All that Dispatch chooses from.
inline constexpr std::array<Variant, 14> kVariants = {{{Shader::kFill, 16},
                                                       {Shader::kContiguous, 16},
                                                       {Shader::kDirect, 1},
                                                       {Shader::kDirect, 2},
                                                       {Shader::kDirect, 4},
                                                       {Shader::kDirect, 8},
                                                       {Shader::kDirect, 16},
                                                       {Shader::kTiled, 1},
                                                       {Shader::kTiled, 2},
                                                       {Shader::kTiled, 4},
                                                       {Shader::kTiled, 8},
                                                       {Shader::kTiled, 16},
                                                       {Shader::kTiled, 4, 2},
                                                       {Shader::kTiled, 4, 4}}};

struct Dispatch {
  // A window has at most 2^30 bytes, and an axis at least two indices.
  static constexpr std::size_t kMaxAxes = 30;
  // A driver need not take more than 128 bytes of push constants.
  static constexpr std::uint32_t kPushedAxes = 9;
  static constexpr std::uint32_t kPushedBytes = 16 + (12 * kPushedAxes);

  // As in shaders/words.glsl.
  struct Arguments {
    std::uint32_t to;
    std::uint32_t from;
    std::uint32_t count;
    std::uint32_t rank;
    std::array<std::array<std::uint32_t, 3>, kMaxAxes> axes;
  };

  // `offset` is in a window, which begins with the first byte of `pattern`.
  static Dispatch ForFill(std::uint64_t offset, std::uint64_t size, std::uint32_t pattern);
  // The copy fits the windows that begin at these offsets.
  static Dispatch ForCopy(const StridedCopy& copy, std::uint64_t to_window,
                          std::uint64_t from_window);

  Variant variant;
  std::uint32_t workgroups;
  Arguments arguments;
};

}  // namespace gpumemd::server::vulkan
