// Telling failures apart. The absl::Status of a failed call carries a Reason, which is more precise
// than its code.

#pragma once

#include "absl/status/status.h"
#include "gpumemd/reason.h"

namespace gpumemd {

// The reason that `status` carries; kUnknown if it has none.
Reason ReasonOf(const absl::Status& status);

}  // namespace gpumemd
