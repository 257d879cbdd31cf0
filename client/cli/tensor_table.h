#pragma once

#include "client/cli/text.h"
#include "gpumemd/bundle.h"

namespace gpumemd::cli {

// A row for each tensor. With `fold`, tensors that are alike except for the numbers in their names
// share a row, whose name has * for each number that differs.
Rows TensorTable(const Tensors& tensors, bool fold);

}  // namespace gpumemd::cli
