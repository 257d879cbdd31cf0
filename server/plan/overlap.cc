#include "server/plan/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <numeric>

namespace gpumemd::server {
namespace {

using Term = Box::Term;

void Insert(Box::Terms& terms, Term term) {
  terms.insert(std::ranges::upper_bound(terms, term.stride, std::greater(), &Term::stride), term);
}

// Adds a term for a search, which needs only the set of sums. Two terms become one if the
// smaller's values fill the gaps between the larger's. The strides must come in rising order.
void Merge(Box::Terms& terms, Term term) {
  if (term.stride == 0 || term.steps == 0) return;
  for (Term& smaller : terms) {
    const std::int64_t ratio = term.stride / smaller.stride;
    if (term.stride % smaller.stride == 0 && ratio <= smaller.steps + 1) {
      smaller.steps += ratio * term.steps;
      return;
    }
  }
  terms.insert(terms.begin(), term);
}

Box::Terms Merged(const Box::Terms& terms) {
  Box::Terms merged;
  std::for_each(terms.rbegin(), terms.rend(), [&](Term term) { Merge(merged, term); });
  return merged;
}

}  // namespace

void Box::Repeat(std::int64_t count, std::int64_t stride) {
  if (count == 1) return;
  (stride < 0 ? first_ : last_) += (count - 1) * stride;
  Insert(terms_, {std::abs(stride), count - 1});
}

Box operator+(Box left, const Box& right) {
  left.first_ += right.first_;
  left.last_ += right.last_;
  for (const Term term : right.terms_) Insert(left.terms_, term);
  return left;
}

Overlap OverlapSearch::Within(const Region& region) {
  if (region.empty()) return Overlap::kUndecided;
  for (auto box = region.begin(); box != region.end(); ++box) {
    if (const Overlap found = Within(*box); found != Overlap::kNo) return found;
    for (auto other = region.begin(); other != box; ++other) {
      if (const Overlap found = Between(*box, *other); found != Overlap::kNo) return found;
    }
  }
  return Overlap::kNo;
}

Overlap OverlapSearch::Between(const Region& one, const Region& other) {
  if (one.empty() || other.empty()) return Overlap::kUndecided;
  for (const Box& left : one) {
    for (const Box& right : other) {
      if (const Overlap found = Between(left, right); found != Overlap::kNo) return found;
    }
  }
  return Overlap::kNo;
}

// Two indices meet if, at the largest stride where they differ, the one is ahead by as much as
// the other gains on the smaller strides.
Overlap OverlapSearch::Within(const Box& box) {
  Box inner;
  for (Box::Terms outer = box.terms(); !outer.empty(); outer.pop_back()) {
    const auto [stride, steps] = outer.back();
    Box ahead = inner + Box(stride);
    ahead.Repeat(steps, stride);
    if (const Overlap found = Between(inner, ahead); found != Overlap::kNo) return found;
    inner.Repeat(steps + 1, stride);
  }
  return Overlap::kNo;
}

// They meet if some way up from the one's first byte and some way down from the other's last
// cover the distance between those.
Overlap OverlapSearch::Between(const Box& one, const Box& other) {
  if (--budget_ < 0) return Overlap::kUndecided;
  if (one.last() < other.first() || other.last() < one.first()) return Overlap::kNo;
  const Box both = one + other;
  budget_ -= std::ssize(both.terms()) * std::ssize(both.terms()) / 4;
  return Solve(Merged(both.terms()), other.last() - one.first());
}

Overlap OverlapSearch::Solve(std::span<const Term> terms, std::int64_t sum) {
  if (terms.empty()) return sum == 0 ? Overlap::kYes : Overlap::kNo;
  budget_ -= std::ssize(terms);
  if (budget_ < 0) return Overlap::kUndecided;
  std::int64_t rest = 0;
  for (const Term term : terms) rest += term.stride * term.steps;
  const std::int64_t after_first = rest - (terms.front().stride * terms.front().steps);
  // What the larger strides cannot make, for want of a common factor, is left to the smaller.
  std::int64_t factor = 0;
  for (const Term term : terms) {
    factor = std::gcd(factor, term.stride);
    rest -= term.stride * term.steps;
    if (factor == 1) break;
    if (sum % factor > rest) return Overlap::kNo;
  }
  const auto [stride, steps] = terms.front();
  for (std::int64_t taken = std::min(steps, sum / stride);
       taken >= 0 && sum - (taken * stride) <= after_first; --taken) {
    const Overlap found = Solve(terms.subspan(1), sum - (taken * stride));
    if (found != Overlap::kNo) return found;
  }
  return Overlap::kNo;
}

}  // namespace gpumemd::server
