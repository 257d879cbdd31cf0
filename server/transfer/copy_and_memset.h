// Memset and copy, as operations for a queue. The views must not be empty.

#pragma once

#include <cstdint>
#include <memory>

#include "server/memory/staging_pool.h"
#include "server/memory/storage.h"

namespace gpumemd::server {

// A value of 1, 2 or 4 bytes that fits a view.
class Pattern {
 public:
  static absl::StatusOr<Pattern> For(const View& target, std::uint32_t value, std::uint32_t width);

  std::uint32_t value() const { return value_; }
  int width() const { return width_; }

 private:
  Pattern(std::uint32_t value, int width) : value_(value), width_(width) {}

  std::uint32_t value_;
  int width_;
};

// For a queue of the target's device.
Operation MemsetOperation(const View& target, Pattern pattern);

// The device whose queue should run a copy.
Device& CopyDevice(const View& to, const View& from);

// For a queue of `device`. Copies directly if that device can reach both views, and otherwise
// through `staging`. The views have one size and may overlap.
Operation CopyOperation(const View& to, const View& from, Device& device,
                        const std::shared_ptr<StagingPool>& staging);

}  // namespace gpumemd::server
