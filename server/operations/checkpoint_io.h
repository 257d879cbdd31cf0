// Passes over a checkpoint's image, on many threads. They can be interrupted even while the
// disk hangs, and then hold no memory of a GPU.

#pragma once

#include <memory>

#include "common/format/checkpoint.h"
#include "server/engine/caller.h"
#include "server/sources/http_session.h"

namespace gpumemd::server {

struct CheckpointPass {
  std::shared_ptr<const format::Checkpoint> checkpoint;
  // The memory to fill or compare, which has the image's size.
  View memory;
  // The parts of the image to pass over, as for Image::PlanStripes.
  std::vector<ByteRange> ranges;
  // Grows by the bytes that have been read.
  std::shared_ptr<ByteCounter> done;
  // The files' session, if they are on a server. It is cancelled if the pass fails.
  std::shared_ptr<HttpSession> session = nullptr;
  // If there is one, it is told of each range once that is in the memory.
  std::function<void(ByteRange)> on_filled = {};
};

// Reads the ranges into the memory. Fails if the files' timestamps show a write since they were
// opened.
absl::Status ReadIntoMemory(Caller& caller, const CheckpointPass& pass, Interrupt interrupt);

// Whether the memory has the image's bytes.
absl::StatusOr<bool> EqualsMemory(Caller& caller, const CheckpointPass& pass, Interrupt interrupt);

// Checks the memory against its files' checksums. It uses neither `ranges` nor `done`.
absl::Status VerifyChecksums(Caller& caller, const CheckpointPass& pass, Interrupt interrupt);

}  // namespace gpumemd::server
