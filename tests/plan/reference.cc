#include "tests/plan/reference.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace gpumemd::reference {
namespace {

struct Element {
  std::size_t cell = 0;
  std::int64_t offset = 0;
};

// Adds the index of the next mode.
Element Descend(Element outer, const Mode& mode, std::int64_t i) {
  if (mode.block_size == 0) return {outer.cell, outer.offset + (i * mode.stride)};
  const std::int64_t block = i / mode.block_size;
  return {(outer.cell * mode.shard_count) + (block % mode.shard_count),
          outer.offset + (block / mode.shard_count * mode.block_stride) +
              (i % mode.block_size * mode.stride)};
}

// In row-major order of the indices, with offsets in bytes.
std::vector<Element> Elements(const CopyLayout& layout) {
  std::vector<Element> elements(1);
  for (const Mode& mode : layout.modes) {
    std::vector<Element> next;
    next.reserve(elements.size() * mode.extent);
    for (const Element outer : elements) {
      for (std::int64_t i = 0; i < mode.extent; ++i) next.push_back(Descend(outer, mode, i));
    }
    elements = std::move(next);
  }
  for (Element& element : elements) element.offset *= layout.element_bytes;
  return elements;
}

std::size_t Cells(const CopyLayout& layout) { return layout.devices.size() / layout.replicas; }

class Dice {
 public:
  explicit Dice(std::mt19937_64& random) : random_(random) {}

  std::int64_t Between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % (high - low + 1));
  }
  bool OneIn(int count) { return Between(1, count) == 1; }
  // Small values are as likely as large ones.
  std::int64_t Scale(std::int64_t high) {
    const double exponent = static_cast<double>(Between(0, 1000)) / 1000;
    return std::llround(std::pow(high, exponent));
  }
  void Shuffle(auto& items) {
    for (auto i = std::ssize(items); i > 1; --i) std::swap(items[i - 1], items[Between(0, i - 1)]);
  }

 private:
  std::mt19937_64& random_;
};

std::vector<std::int64_t> RandomShape(Dice& dice, std::int64_t max_elements) {
  std::vector<std::int64_t> shape(dice.OneIn(10) ? dice.Between(0, 10) : dice.Between(2, 4));
  const bool powers_of_two = dice.OneIn(3);
  std::int64_t left = dice.Between(1, max_elements);
  for (std::size_t i = 0; i < shape.size(); ++i) {
    const auto share = std::llround(std::pow(left, 1.0 / static_cast<double>(shape.size() - i)));
    shape[i] = i + 1 < shape.size() && dice.OneIn(3) ? dice.Scale(left) : share;
    if (powers_of_two) shape[i] = std::llround(std::exp2(std::floor(std::log2(shape[i]))));
    left = std::max<std::int64_t>(1, left / shape[i]);
    if (dice.OneIn(200)) shape[i] = 0;
  }
  dice.Shuffle(shape);
  return shape;
}

CopyLayout RandomLayout(Dice& dice, const Variety& variety, std::uint32_t element_bytes,
                        const std::vector<std::int64_t>& shape, bool is_source) {
  CopyLayout layout{.element_bytes = element_bytes};
  layout.modes.resize(shape.size());
  // Each stride, with how often it is taken.
  std::vector<std::pair<std::int64_t*, std::int64_t>> levels;
  std::size_t shards = 1;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    Mode& mode = layout.modes[i];
    mode.extent = shape[i];
    if (!variety.blocks || !dice.OneIn(2)) {
      levels.emplace_back(&mode.stride, mode.extent);
      continue;
    }
    mode.block_size = dice.Scale(mode.extent + 1);
    mode.shard_count = shards < 4 ? dice.Between(1, 3) : 1;
    shards *= mode.shard_count;
    levels.emplace_back(&mode.stride, mode.block_size);
    levels.emplace_back(&mode.block_stride, (mode.extent / mode.block_size / mode.shard_count) + 1);
  }
  dice.Shuffle(levels);
  const bool dense = dice.OneIn(2);
  std::int64_t span = 1;
  int spreads = 2;
  for (const auto& [stride, count] : levels) {
    if (!dense && dice.OneIn(3) && spreads-- > 0) span += dice.Between(1, 3);
    *stride = !dense && dice.OneIn(4) ? -span : span;
    if (is_source && !dense && dice.OneIn(8)) {
      *stride = dice.Between(-2, 2);
    } else {
      span *= std::max<std::int64_t>(count, 1);
    }
  }
  layout.replicas = variety.blocks && dice.OneIn(4) ? 2 : 1;
  for (std::size_t i = 0; i < shards * layout.replicas; ++i) {
    layout.devices.push_back(variety.devices[dice.Between(0, std::ssize(variety.devices) - 1)]);
  }
  return layout;
}

std::string Describe(const CopyLayout& layout, const std::vector<std::int32_t>& labels) {
  std::string text = fmt::format("{} bytes, {} replica(s),", layout.element_bytes, layout.replicas);
  for (std::size_t i = 0; i < layout.modes.size(); ++i) {
    const Mode& mode = layout.modes[i];
    text += fmt::format(" {}:{{{}, {}, {}, {}, {}}}", labels[i], mode.extent, mode.stride,
                        mode.shard_count, mode.block_size, mode.block_stride);
  }
  for (const std::string& device : layout.devices) text += " " + device;
  return text;
}

CopyLayout RowMajor(std::uint32_t element_bytes, const std::vector<std::int64_t>& shape,
                    const std::string& device) {
  CopyLayout layout{element_bytes, std::vector<Mode>(shape.size()), {device}};
  std::int64_t stride = 1;
  for (std::size_t i = shape.size(); i-- > 0; stride *= shape[i]) {
    layout.modes[i] = {shape[i], stride};
  }
  return layout;
}

}  // namespace

std::vector<Reach> ReachOf(const CopyLayout& layout) {
  std::vector<Reach> reaches(layout.devices.size());
  for (const auto [cell, offset] : Elements(layout)) {
    reaches[cell] = {std::min(reaches[cell].begin, offset),
                     std::max(reaches[cell].end, offset + layout.element_bytes)};
  }
  for (std::size_t i = 0; i < reaches.size(); ++i) reaches[i] = reaches[i % Cells(layout)];
  return reaches;
}

std::vector<std::int64_t> OffsetsOf(const CopyLayout& layout, std::size_t shard) {
  std::vector<std::int64_t> offsets;
  for (const auto [cell, offset] : Elements(layout)) {
    if (cell == shard % Cells(layout)) offsets.push_back(offset);
  }
  return offsets;
}

void Copy(const CopySpec& spec, std::span<std::byte* const> to, std::span<std::byte* const> from) {
  const std::vector<Element> sources = Elements(spec.source);
  // For each of the destination's elements, the number of the source's.
  CopyLayout numbering{.element_bytes = 1};
  for (const std::int32_t label : spec.destination_labels) {
    std::size_t i = spec.source.modes.size() - 1;
    std::int64_t stride = 1;
    for (; spec.source_labels[i] != label; --i) stride *= spec.source.modes[i].extent;
    numbering.modes.push_back({spec.source.modes[i].extent, stride});
  }
  const std::vector<Element> numbers = Elements(numbering);
  const std::vector<Element> targets = Elements(spec.destination);
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const Element source = sources[numbers[i].offset];
    for (std::size_t shard = targets[i].cell; shard < to.size(); shard += Cells(spec.destination)) {
      std::memcpy(to[shard] + targets[i].offset, from[source.cell] + source.offset,
                  spec.source.element_bytes);
    }
  }
}

std::string Describe(const CopySpec& spec) {
  return "to " + Describe(spec.destination, spec.destination_labels) + "\nfrom " +
         Describe(spec.source, spec.source_labels);
}

CopySpec RandomSpec(std::mt19937_64& random, const Variety& variety) {
  Dice dice(random);
  const std::uint32_t element_bytes = 1U << dice.Between(0, 4);
  const std::vector<std::int64_t> shape = RandomShape(dice, variety.max_bytes / element_bytes);
  CopySpec spec{.source_labels = std::vector<std::int32_t>(shape.size())};
  std::iota(spec.source_labels.begin(), spec.source_labels.end(), 0);
  spec.destination_labels = spec.source_labels;
  dice.Shuffle(spec.destination_labels);
  std::vector<std::int64_t> permuted;
  permuted.reserve(shape.size());
  for (const std::int32_t label : spec.destination_labels) permuted.push_back(shape[label]);
  spec.source = RandomLayout(dice, variety, element_bytes, shape, /*is_source=*/true);
  spec.destination = RandomLayout(dice, variety, element_bytes, permuted, /*is_source=*/false);
  return spec;
}

CopySpec Permutation(std::uint32_t element_bytes, const std::vector<std::int64_t>& shape,
                     const std::vector<std::int32_t>& axes, const std::string& to,
                     const std::string& from) {
  std::vector<std::int64_t> permuted;
  permuted.reserve(shape.size());
  for (const std::int32_t axis : axes) permuted.push_back(shape[axis]);
  std::vector<std::int32_t> labels(shape.size());
  std::iota(labels.begin(), labels.end(), 0);
  return {RowMajor(element_bytes, permuted, to), axes, RowMajor(element_bytes, shape, from),
          labels};
}

}  // namespace gpumemd::reference
