// Making a bundle's copy in pinned host memory, and reading it.

#pragma once

#include "server/catalogue/bundle.h"
#include "server/tiers/packer.h"

namespace gpumemd::server {

// A HostCopy whose chunks have their sizes and places, and whose segments have no storage yet.
absl::StatusOr<HostCopy> PlanHostCopy(const Bundle& bundle, StagingPool* staging,
                                      Interrupt interrupt);
// What a planned copy will take of its pool.
std::uint64_t PlannedBytes(const HostCopy& copy);

// Allocates the planned segments, and fills and verifies them.
absl::Status WriteHostCopy(
    const Bundle& bundle, HostCopy& copy,
    absl::FunctionRef<absl::StatusOr<std::shared_ptr<Storage>>(std::uint64_t)> allocate,
    StagingPool* staging, Interrupt interrupt);

absl::Status ReadHostCopy(const HostCopy& copy, const Blocks& blocks, StagingPool* staging,
                          Interrupt interrupt);

}  // namespace gpumemd::server
