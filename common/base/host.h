// What this process may really use of its host, inside a container too.

#pragma once

#include <cstdint>
#include <string>

namespace gpumemd {

// `root` stands for "/", so that tests can supply /proc and /sys.

// The smaller of physical memory and the cgroup's limit.
std::uint64_t HostMemoryBytes(const std::string& root = "");

struct AvailableMemory {
  std::uint64_t bytes;
  // What has no more than that: "the host" or "the cgroup PATH".
  std::string scope;
};

// What can be allocated now without swapping or an OOM kill: the least that the host, the cgroup or
// any of its ancestors has left. Page cache that the kernel can reclaim counts as available.
AvailableMemory AvailableHostMemory(const std::string& root = "");

// The smaller of the affinity mask and the cgroup's quota, rounded up.
unsigned AvailableCpus(const std::string& root = "");

}  // namespace gpumemd
