// What this process may really use of its host, inside a container too.

#pragma once

#include <cstdint>
#include <string>

namespace gpumemd {

// `root` stands for "/", so that tests can supply /proc and /sys.

// The smaller of physical memory and the cgroup's limit.
std::uint64_t HostMemoryBytes(const std::string& root = "");

// The smaller of the affinity mask and the cgroup's quota, rounded up.
unsigned AvailableCpus(const std::string& root = "");

}  // namespace gpumemd
