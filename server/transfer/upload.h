#pragma once

#include <functional>
#include <memory>
#include <span>

#include "common/chunk.h"
#include "server/memory/storage.h"
#include "server/tenancy/tenant.h"
#include "server/transfer/staging_pipeline.h"

namespace gpumemd::server {

// Fills a view from front to back with bytes from pageable memory. Between calls it holds no
// staging slot. Not thread-safe.
class Upload {
 public:
  // Earlier work on the view must have finished. `staging` is needed for a GPU.
  static absl::StatusOr<Upload> Begin(View target, StagingPool* staging, ByteCounter& counter);

  // `landed` is called by a Finish that succeeds.
  void OnFinish(std::function<void(const View&)> landed) { landed_ = std::move(landed); }

  // Appends the pieces. Returns when they have been read, perhaps before they have landed.
  absl::Status Write(std::span<const Bytes> pieces, Interrupt interrupt);
  // Waits until all has landed. Fails unless the whole view was written.
  absl::Status Finish();

 private:
  Upload(View target, Storage::Writer writer, StagingPool* staging, ByteCounter& counter)
      : target_(std::move(target)),
        writer_(std::move(writer)),
        staging_(staging),
        counter_(&counter) {}

  View target_;
  Storage::Writer writer_;
  StagingPool* staging_;
  ByteCounter* counter_;
  std::function<void(const View&)> landed_;
  std::unique_ptr<StagingPipeline>
      pipeline_;  // Null for a CPU. Drained before the members above let go.
  std::uint64_t written_ = 0;
};

}  // namespace gpumemd::server
