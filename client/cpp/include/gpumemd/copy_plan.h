// Copies that change a tensor's layout, cut it, or spread it over devices. Tensor's methods make a
// plan for each copy; make one yourself to repeat it, to use streams, or for block-cyclic layouts.
//
//   const gpumemd::CopyPlan transpose = client.CreateCopyPlan({
//       .destination = {.element_bytes = 4, .modes = {{3, 2}, {2, 1}}, .devices = {"cuda:1"}},
//       .destination_labels = {'j', 'i'},
//       .source = {.element_bytes = 4, .modes = {{2, 3}, {3, 1}}, .devices = {"cuda:0"}},
//       .source_labels = {'i', 'j'}}).value();
//   transpose.Run({{to}}, {{from}});

#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "gpumemd/buffer.h"
#include "gpumemd/copy_layout.h"
#include "gpumemd/stream.h"

namespace gpumemd {

// The memory for one entry of a CopyLayout's devices.
struct Shard {
  Buffer buffer;
  // The byte where the element with all indices zero is, or would be. Any alignment will do.
  std::uint64_t offset = 0;
};

struct RunOptions {
  // None for the default streams, or one on each of the plan's devices, in their order. The copy
  // comes after the earlier work of all of them, and before their later work.
  std::vector<Stream> streams = {};
  // Return when done, not when queued.
  bool wait = false;
};

// A copy between two layouts, checked once and run any number of times. Thread-safe. Copies of this
// object share one plan, which is released with the last of them; its queued runs still finish.
class CopyPlan {
 public:
  // Moving copies, so a moved-from object stays valid.
  CopyPlan(const CopyPlan&) = default;
  CopyPlan& operator=(const CopyPlan&) = default;

  const CopyPlanInfo& info() const { return info_; }

  // Queues the copy. Each list has one shard for each entry of its layout's devices. The
  // destination's elements must not overlap each other or the source's. A run that is refused has
  // moved no byte.
  absl::Status Run(const std::vector<Shard>& destination, const std::vector<Shard>& source,
                   const RunOptions& options = {}) const;

  // Releases the plan now, for all copies. Repeating it is harmless.
  absl::Status Release() const;

 private:
  friend struct internal::PrivateAccess;
  CopyPlan(std::shared_ptr<internal::Reference> reference, CopyPlanInfo info)
      : reference_(std::move(reference)), info_(std::move(info)) {}

  std::shared_ptr<internal::Reference> reference_;
  CopyPlanInfo info_;
};

}  // namespace gpumemd
