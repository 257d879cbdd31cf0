// Passes over a checkpoint's whole image, on many threads. They can be interrupted even while the
// disk hangs, and then hold no memory of a GPU.

#pragma once

#include <memory>

#include "common/format/checkpoint.h"
#include "server/engine/caller.h"

namespace gpumemd::server {

struct CheckpointPass {
  std::shared_ptr<const format::Checkpoint> checkpoint;
  // Of the image's size.
  View memory;
  // Grows by the bytes that have been read.
  std::shared_ptr<ByteCounter> done;
};

// Fails if the files have had a stamped write since they were opened.
absl::Status ReadIntoMemory(Caller& caller, const CheckpointPass& pass, Interrupt interrupt);

// Whether the memory has the image's bytes.
absl::StatusOr<bool> EqualsMemory(Caller& caller, const CheckpointPass& pass, Interrupt interrupt);

}  // namespace gpumemd::server
