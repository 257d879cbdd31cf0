#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "common/base/range.h"

namespace gpumemd::server {

// Notices writes to some ranges of a storage, so that a copy of them can be known to be of one
// moment. Thread-safe.
class WriteWatch {
 public:
  // The ranges are in order, apart and not empty.
  explicit WriteWatch(std::vector<ByteRange> ranges) : ranges_(std::move(ranges)) {}

  void NoteWrite(ByteRange write) {
    const auto next = std::ranges::upper_bound(ranges_, write.begin, {}, &ByteRange::end);
    if (write.begin < write.end && next != ranges_.end() && next->begin < write.end) {
      written_ = true;
    }
  }

  bool written() const { return written_; }

 private:
  const std::vector<ByteRange> ranges_;
  std::atomic<bool> written_ = false;
};

}  // namespace gpumemd::server
