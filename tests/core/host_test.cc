// What the daemon concludes from /proc, /sys and /dev, and how it keeps within the host's memory.

#include "common/base/host.h"

#include <filesystem>
#include <fstream>

#include "server/device/cpu/host_memory_limiter.h"
#include "server/device/gpu_presence.h"
#include "tests/support/testing.h"

namespace gpumemd::server {
namespace {

class HostFilesTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  template <typename... Args>
  void WriteFile(const std::string& name, fmt::format_string<Args...> format, Args&&... args) {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << fmt::format(format, std::forward<Args>(args)...) << '\n';
  }

  void AddPciFunction(const std::string& name, const char* vendor, const char* device_class) {
    WriteFile("sys/bus/pci/devices/" + name + "/vendor", "{}", vendor);
    WriteFile("sys/bus/pci/devices/" + name + "/class", "{}", device_class);
  }

  const std::filesystem::path root_ =
      fmt::format("{}host-files-{}", testing::TempDir(), ::getpid());
};

TEST_F(HostFilesTest, TheHostHasWhatItsKernelCallsAvailable) {
  WriteFile("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 100 kB\nMemAvailable: 700 kB");
  WriteFile("proc/self/cgroup", "0::/job");
  WriteFile("sys/fs/cgroup/job/memory.max", "max");
  EXPECT_EQ(AvailableHostMemory(root_).bytes, 700 * kKiB);
  EXPECT_EQ(AvailableHostMemory(root_).scope, "the host");
}

TEST_F(HostFilesTest, ACgroupV2HasItsPageCacheAvailableButNotItsSharedMemory) {
  WriteFile("proc/self/cgroup", "0::/");
  WriteFile("sys/fs/cgroup/memory.max", "1000");
  WriteFile("sys/fs/cgroup/memory.current", "990");
  WriteFile("sys/fs/cgroup/memory.stat", "file 900\nshmem 600\ninactive_file 200\nactive_file 100");
  EXPECT_EQ(AvailableHostMemory(root_).bytes, 310);
  WriteFile("sys/fs/cgroup/memory.high", "800");
  EXPECT_EQ(AvailableHostMemory(root_).bytes, 110);
  WriteFile("sys/fs/cgroup/memory.high", "500");
  EXPECT_EQ(AvailableHostMemory(root_).bytes, 0);
}

TEST_F(HostFilesTest, AnAncestorThatOthersHaveFilledDecides) {
  WriteFile("proc/self/cgroup", "0::/pod/container");
  WriteFile("sys/fs/cgroup/pod/container/memory.max", "1000");
  WriteFile("sys/fs/cgroup/pod/container/memory.current", "100");
  WriteFile("sys/fs/cgroup/pod/memory.max", "5000");
  WriteFile("sys/fs/cgroup/pod/memory.current", "4950");
  EXPECT_EQ(AvailableHostMemory(root_).bytes, 50);
  EXPECT_TRUE(AvailableHostMemory(root_).scope.ends_with("/pod"));
}

TEST_F(HostFilesTest, ACgroupV1CountsItsSubtreeAndTheLimitsOfHiddenAncestors) {
  const std::string group = "sys/fs/cgroup/memory/memory.";
  const std::string cache = "inactive_file 1\ntotal_inactive_file 200\ntotal_active_file 100";
  WriteFile("proc/self/cgroup", "4:memory:/docker/unmounted\n0::/");
  WriteFile(group + "limit_in_bytes", "2000");
  WriteFile(group + "usage_in_bytes", "900");
  WriteFile(group + "stat", "{}", cache);
  EXPECT_EQ(AvailableHostMemory(root_).bytes, 1400);

  WriteFile(group + "limit_in_bytes", "9223372036854771712");
  WriteFile(group + "stat", "{}\nhierarchical_memory_limit 1000", cache);
  EXPECT_EQ(AvailableHostMemory(root_).bytes, 400);

  WriteFile(group + "memsw.usage_in_bytes", "1150");
  WriteFile(group + "stat", "{}\nhierarchical_memory_limit 1000\nhierarchical_memsw_limit 1200",
            cache);
  EXPECT_EQ(AvailableHostMemory(root_).bytes, 350);
}

TEST_F(HostFilesTest, AHostHasAGpuThatNoDriverServes) {
  WriteFile("proc/self/mounts", "udev /dev devtmpfs rw 0 0");
  AddPciFunction("audio", "0x10de", "0x040300");
  AddPciFunction("console", "0x1a03", "0x030000");
  EXPECT_EQ(FindGpuHardware(root_), std::nullopt);
  AddPciFunction("gpu", "0x10de", "0x030200");
  EXPECT_EQ(FindGpuHardware(root_), root_ / "sys/bus/pci/devices/gpu");
  std::filesystem::create_symlink("../vfio-pci", root_ / "sys/bus/pci/devices/gpu/driver");
  EXPECT_EQ(FindGpuHardware(root_), std::nullopt);
}

TEST_F(HostFilesTest, AContainerHasOnlyTheGpusThatItWasGiven) {
  WriteFile("proc/self/mounts", "udev /dev devtmpfs rw 0 0\ntmpfs /dev tmpfs rw 0 0");
  AddPciFunction("gpu", "0x10de", "0x030200");
  WriteFile("dev/nvidiactl", "");
  WriteFile("dev/nvidia-uvm", "");
  EXPECT_EQ(FindGpuHardware(root_), std::nullopt);
  WriteFile("dev/nvidia3", "");
  EXPECT_EQ(FindGpuHardware(root_), root_ / "dev/nvidia3");
}

TEST(GpuPresenceTest, NamingAMissingGpuIsNotAskingForNone) {
  for (const char* none : {"", "-1", "none", "NoDevFiles"}) EXPECT_TRUE(HidesAllGpus(none)) << none;
  for (const char* some : {"7", "0,-1", "GPU-12", "MIG-12"})
    EXPECT_FALSE(HidesAllGpus(some)) << some;
  EXPECT_FALSE(HidesAllGpus(nullptr));
}

class HostMemoryLimiterTest : public testing::Test {
 protected:
  HostMemoryLimiter MakeLimiter(std::chrono::milliseconds max_age) {
    const auto read = [this] {
      ++readings_;
      return AvailableMemory{available_, "the host"};
    };
    return HostMemoryLimiter(read, max_age);
  }

  // `meanwhile` runs during each step.
  absl::Status Take(
      HostMemoryLimiter& limiter, std::uint64_t size,
      const std::function<void()>& meanwhile = [] {}) {
    return limiter.Commit(size, [&](std::uint64_t /*offset*/, std::uint64_t length) {
      meanwhile();
      EXPECT_LE(length, available_) << "the kernel would have killed a process";
      available_ -= length;
      return absl::OkStatus();
    });
  }

  std::uint64_t available_ = kGiB;
  int readings_ = 0;
};

TEST_F(HostMemoryLimiterTest, RefusesTooMuchBeforeTakingAny) {
  HostMemoryLimiter limiter = MakeLimiter({});
  EXPECT_FAILS(kOutOfMemory, "the host is out of memory", Take(limiter, kGiB));
  EXPECT_EQ(available_, kGiB);
  EXPECT_OK(Take(limiter, 900 * kMiB));
  EXPECT_EQ(available_, 124 * kMiB);
}

TEST_F(HostMemoryLimiterTest, OverlappingAllocationsAreNotPromisedTheSameMemory) {
  HostMemoryLimiter limiter = MakeLimiter({});
  EXPECT_OK(Take(limiter, 600 * kMiB, [&] {
    EXPECT_FAILS(kOutOfMemory, "", Take(limiter, 600 * kMiB));
    EXPECT_OK(Take(limiter, 2 * kMiB));
  }));
}

TEST_F(HostMemoryLimiterTest, GivesUpWhenAnotherProcessTakesTheMemory) {
  HostMemoryLimiter limiter = MakeLimiter({});
  EXPECT_FAILS(kOutOfMemory, "", Take(limiter, 800 * kMiB, [&] { available_ -= 50 * kMiB; }));
  available_ = kGiB;
  EXPECT_OK(Take(limiter, 900 * kMiB));
}

TEST_F(HostMemoryLimiterTest, SmallAllocationsShareAReadingUntilItIsUsedUp) {
  HostMemoryLimiter limiter = MakeLimiter(std::chrono::hours(1));
  for (int i = 0; i < 400; ++i) ASSERT_OK(Take(limiter, 2 * kMiB));
  EXPECT_EQ(readings_, 1);
  EXPECT_FAILS(kOutOfMemory, "", Take(limiter, 200 * kMiB));
  available_ = kGiB;
  EXPECT_OK(Take(limiter, 200 * kMiB));
}

}  // namespace
}  // namespace gpumemd::server
