// Whether strided sets of bytes meet. This is a bounded knapsack problem, and hard in general; but
// the strides of slices, transposes and tiles leave a search almost no choices.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"

namespace gpumemd::server {

// The sums of a first byte and one value of each term.
class Box {
 public:
  // The values 0, stride, ..., steps * stride. Neither figure is negative.
  struct Term {
    std::int64_t stride;
    std::int64_t steps;
  };
  using Terms = absl::InlinedVector<Term, 8>;

  explicit Box(std::int64_t first = 0) : first_(first), last_(first) {}

  // Makes it `count` copies of itself, `stride` apart.
  void Repeat(std::int64_t count, std::int64_t stride);
  // All sums of one byte of each.
  friend Box operator+(Box left, const Box& right);

  std::int64_t first() const { return first_; }
  std::int64_t last() const { return last_; }
  // By falling stride.
  const Terms& terms() const { return terms_; }

 private:
  std::int64_t first_;
  std::int64_t last_;
  Terms terms_;
};

// A union of boxes. An empty one stands for a region that was too intricate to list.
using Region = std::vector<Box>;

enum class Overlap : std::uint8_t { kNo, kYes, kUndecided };

// Answers exactly, until all its questions together have used up a fixed amount of work.
class OverlapSearch {
 public:
  // Whether a byte of the region is there more than once.
  Overlap Within(const Region& region);
  Overlap Between(const Region& one, const Region& other);

 private:
  Overlap Within(const Box& box);
  Overlap Between(const Box& one, const Box& other);
  // Whether one value of each term can add up to `sum`. The strides fall.
  Overlap Solve(std::span<const Box::Term> terms, std::int64_t sum);

  // In terms looked at; a fraction of a second.
  std::int64_t budget_ = 1 << 24;
};

}  // namespace gpumemd::server
