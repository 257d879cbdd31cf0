#pragma once

#include "common/cli/documents.h"

namespace gpumemd::cli {

// What gpumemctl's man page and completions have besides its commands and options.
Manual MakeManual();

}  // namespace gpumemd::cli
