#include "common/base/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "common/base/strings.h"

namespace gpumemd {
namespace {

namespace fs = std::filesystem;

struct Cgroup {
  fs::path directory;
  bool unified;
  // The highest that is mounted. In a container it has ancestors all the same.
  bool is_top;
};

// This process's cgroup and its ancestors, whose limits apply as well, in both the unified
// hierarchy and the one that version 1 has for `controller`.
std::vector<Cgroup> Cgroups(const std::string& root, const std::string& controller) {
  std::vector<Cgroup> cgroups;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string_view> fields = Split(line, ':');
    if (fields.size() < 3) continue;
    const std::vector<std::string_view> controllers = Split(fields[1], ',');
    const fs::path path = line.substr(fields[2].data() - line.data());  // It may have colons.
    const bool unified = fields[1].empty();
    if (!unified && std::ranges::find(controllers, controller) == controllers.end()) continue;
    fs::path directory = root + "/sys/fs/cgroup/" + (unified ? "" : controller);
    cgroups.push_back({directory, unified, /*is_top=*/true});
    for (const fs::path& part : path.relative_path()) {
      cgroups.push_back({directory /= part, unified, /*is_top=*/false});
    }
  }
  return cgroups;
}

// Word `index` of a file as a number. A missing file and "max" give 0, and "-1" stays negative.
std::int64_t ReadNumber(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  std::int64_t number = 0;
  for (int i = 0; i <= index; ++i) file >> number;
  return file ? number : 0;
}

// A file whose lines each begin with a name and a number.
std::map<std::string, std::int64_t> ReadCounters(const fs::path& path) {
  std::map<std::string, std::int64_t> counters;
  std::ifstream file(path);
  std::string name;
  for (std::int64_t number = 0; file >> name >> number;) {
    counters[name] = number;
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return counters;
}

constexpr std::int64_t kUnlimitedBytes = std::numeric_limits<std::int64_t>::max();

// Version 1 writes "no limit" as a number close to the largest.
std::int64_t AsMemoryLimit(std::int64_t number) {
  return number > 0 && number < kUnlimitedBytes / 2 ? number : kUnlimitedBytes;
}

// Shared memory is in the cgroup's "file" and "cache" too, but cannot be dropped. The lists of file
// pages that these two functions count leave it out.

std::int64_t AvailableInCgroupV2(const fs::path& directory) {
  // Beyond memory.high the kernel kills nothing, but it all but stops the cgroup's processes.
  const std::int64_t limit = std::min(AsMemoryLimit(ReadNumber(directory / "memory.max")),
                                      AsMemoryLimit(ReadNumber(directory / "memory.high")));
  if (limit == kUnlimitedBytes) return limit;
  auto stat = ReadCounters(directory / "memory.stat");
  return limit - ReadNumber(directory / "memory.current") + stat["active_file"] +
         stat["inactive_file"] + stat["slab_reclaimable"];
}

std::int64_t AvailableInCgroupV1(const fs::path& directory, bool is_top) {
  std::int64_t limit = AsMemoryLimit(ReadNumber(directory / "memory.limit_in_bytes"));
  if (limit == kUnlimitedBytes && !is_top) return limit;
  auto stat = ReadCounters(directory / "memory.stat");
  // This covers the ancestors that a container cannot see.
  limit = std::min(limit, AsMemoryLimit(stat["hierarchical_memory_limit"]));
  if (limit == kUnlimitedBytes) return limit;
  std::int64_t left = limit - ReadNumber(directory / "memory.usage_in_bytes");
  if (const std::int64_t with_swap = AsMemoryLimit(stat["hierarchical_memsw_limit"]);
      with_swap != kUnlimitedBytes) {
    left = std::min(left, with_swap - ReadNumber(directory / "memory.memsw.usage_in_bytes"));
  }
  return left + stat["total_active_file"] + stat["total_inactive_file"];
}

}  // namespace

std::uint64_t HostMemoryBytes(const std::string& root) {
  std::int64_t bytes = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  for (const Cgroup& cgroup : Cgroups(root, "memory")) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      const std::int64_t limit = ReadNumber(cgroup.directory / name);
      if (limit > 0) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

AvailableMemory AvailableHostMemory(const std::string& root) {
  AvailableMemory least{kUnlimitedBytes, "the host"};
  if (auto host = ReadCounters(root + "/proc/meminfo"); host.contains("MemAvailable:")) {
    least.bytes = host["MemAvailable:"] * 1024;
  }
  for (const Cgroup& cgroup : Cgroups(root, "memory")) {
    const std::int64_t bytes = cgroup.unified
                                   ? AvailableInCgroupV2(cgroup.directory)
                                   : AvailableInCgroupV1(cgroup.directory, cgroup.is_top);
    if (std::cmp_less(bytes, least.bytes)) {
      least = {static_cast<std::uint64_t>(std::max<std::int64_t>(bytes, 0)),
               "the cgroup " + cgroup.directory.string()};
    }
  }
  return least;
}

unsigned AvailableCpus(const std::string& root) {
  cpu_set_t mask;
  std::int64_t cpus = ::sched_getaffinity(0, sizeof mask, &mask) == 0
                          ? CPU_COUNT(&mask)
                          : std::max(1U, std::thread::hardware_concurrency());
  const auto apply = [&cpus](std::int64_t quota, std::int64_t period) {
    if (quota > 0 && period > 0) cpus = std::min(cpus, (quota + period - 1) / period);
  };
  for (const Cgroup& cgroup : Cgroups(root, "cpu")) {
    const fs::path& directory = cgroup.directory;
    apply(ReadNumber(directory / "cpu.max"), ReadNumber(directory / "cpu.max", 1));
    apply(ReadNumber(directory / "cpu.cfs_quota_us"), ReadNumber(directory / "cpu.cfs_period_us"));
  }
  return static_cast<unsigned>(cpus);
}

}  // namespace gpumemd
