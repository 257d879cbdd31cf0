#include "common/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "absl/strings/str_split.h"

namespace gpumemd {
namespace {

namespace fs = std::filesystem;

// The directories of this process's cgroup and of its ancestors, whose limits apply as well, in
// both the unified hierarchy and the one that version 1 has for `controller`.
std::vector<fs::path> CgroupDirectories(const std::string& root, const std::string& controller) {
  std::vector<fs::path> directories;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    const bool unified = fields[1].empty();
    if (!unified && std::ranges::find(controllers, controller) == controllers.end()) continue;
    fs::path directory = root + "/sys/fs/cgroup/" + (unified ? "" : controller);
    directories.push_back(directory);
    for (const fs::path& part : fs::path(fields[2]).relative_path()) {
      directories.push_back(directory /= part);
    }
  }
  return directories;
}

// Word `index` of a file as a number. A missing file and "max" give 0, and "-1" stays negative.
std::int64_t ReadNumber(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  std::int64_t number = 0;
  for (int i = 0; i <= index; ++i) file >> number;
  return file ? number : 0;
}

}  // namespace

std::uint64_t HostMemoryBytes(const std::string& root) {
  std::int64_t bytes = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  for (const fs::path& directory : CgroupDirectories(root, "memory")) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      const std::int64_t limit = ReadNumber(directory / name);
      if (limit > 0) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

unsigned AvailableCpus(const std::string& root) {
  cpu_set_t mask;
  std::int64_t cpus = ::sched_getaffinity(0, sizeof mask, &mask) == 0
                          ? CPU_COUNT(&mask)
                          : std::max(1U, std::thread::hardware_concurrency());
  const auto apply = [&cpus](std::int64_t quota, std::int64_t period) {
    if (quota > 0 && period > 0) cpus = std::min(cpus, (quota + period - 1) / period);
  };
  for (const fs::path& directory : CgroupDirectories(root, "cpu")) {
    apply(ReadNumber(directory / "cpu.max"), ReadNumber(directory / "cpu.max", 1));
    apply(ReadNumber(directory / "cpu.cfs_quota_us"), ReadNumber(directory / "cpu.cfs_period_us"));
  }
  return static_cast<unsigned>(cpus);
}

}  // namespace gpumemd
