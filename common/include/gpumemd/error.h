// Every absl::Status that gpumemd makes carries a Reason.

#pragma once

#include "absl/status/status.h"
#include "gpumemd/reason.h"

namespace gpumemd {

// The reason that `status` carries; kUnknown if it has none.
Reason ReasonOf(const absl::Status& status);

}  // namespace gpumemd
