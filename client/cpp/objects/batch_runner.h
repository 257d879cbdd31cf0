#pragma once

#include <memory>
#include <span>

#include "client/cpp/session/connection.h"

namespace gpumemd::internal {

// Runs a batch that implements one method of the library, so its error names no operation's index.
BatchResult RunAsOneCall(const std::shared_ptr<Connection>& connection, const Batch& batch);

// Runs any number of operations that create nothing, in as few batches as the daemon allows. Stops
// at the first failure.
absl::Status RunOperations(Connection& connection, std::span<const v1::Operation> operations);

}  // namespace gpumemd::internal
