// Layouts by their definition, element by element, and random ones to try.

#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "gpumemd/copy_layout.h"

namespace gpumemd::reference {

// In bytes from the element with all indices zero. Both are 0 for a shard without elements.
struct Reach {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

// By shard.
std::vector<Reach> ReachOf(const CopyLayout& layout);
// The offsets of a shard's elements, in bytes.
std::vector<std::int64_t> OffsetsOf(const CopyLayout& layout, std::size_t shard);

// The pointers are those of each shard's element with all indices zero. Reads the first replica.
void Copy(const CopySpec& spec, std::span<std::byte* const> to, std::span<std::byte* const> from);

std::string Describe(const CopySpec& spec);

struct Variety {
  std::int64_t max_bytes;
  // What shards may be on.
  std::vector<std::string> devices;
  bool blocks = false;
};

// A valid copy, with strides of any order and sign, holes, and a source that may repeat itself.
CopySpec RandomSpec(std::mt19937_64& random, const Variety& variety);

// Row-major to row-major, where the destination's mode i is the source's mode axes[i].
CopySpec Permutation(std::uint32_t element_bytes, const std::vector<std::int64_t>& shape,
                     const std::vector<std::int32_t>& axes, const std::string& to,
                     const std::string& from);

}  // namespace gpumemd::reference
