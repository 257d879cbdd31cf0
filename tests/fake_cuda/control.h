// What a test and the fake CUDA driver in another process share, through a mapped file.

#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <new>
#include <string>
#include <string_view>

#include "common/base/unique_fd.h"

namespace fake_cuda {

// Names the file. Without it the driver uses the defaults below.
inline constexpr const char* kControlVariable = "FAKE_CUDA_CONTROL";
// The exit status of a process that misuses the driver.
inline constexpr int kMisuseStatus = 86;
inline constexpr std::uint64_t kDeviceBytes = std::uint64_t{1} << 30;
inline constexpr int kMaxDevices = 8;

struct Control {
  static constexpr int kNothing = -1;

  // Makes the call of `function` after the next `skip` fail with `error`. An empty name matches
  // all functions that can fail, and is then replaced by that of the one that did.
  void FailOnce(std::string_view function, int error, int skip = 0) {
    failing_function.fill(0);
    function.copy(failing_function.data(), failing_function.size() - 1);
    failing_error = error;
    calls_until_failure = skip + 1;
  }

  // Set by the test. Devices 0 and 1 are peers; the others have none.
  std::atomic<int> device_count = 3;
  // A stream stops at a memset of this value, until this changes.
  std::atomic<int> held_value = kNothing;
  // Once set, all calls that touch a device return this, and queued work is dropped.
  std::atomic<int> sticky_error = 0;
  // What cuInit returns if there are devices.
  std::atomic<int> init_error = 0;
  // As 12020 for CUDA 12.2. With 0 it is that of the headers.
  std::atomic<int> driver_version = 0;
  // As 75 for 7.5. With 0 its parts are the numbers of their attributes.
  std::atomic<int> compute_capability = 0;
  // Sets of devices, with one bit for each.
  std::atomic<int> lost_mask = 0;  // They cannot even be described.
  std::atomic<int> full_mask = 0;  // They have no room for a context.
  std::atomic<int> exclusive_mask = 0;
  std::atomic<int> mps_mask = 0;
  std::atomic<int> mig_mask = 0;
  std::atomic<int> no_rdma_mask = 0;
  // Set by the driver: the architecture of the last PTX that it loaded, as 80 for sm_80.
  std::atomic<int> ptx_target = 0;
  // Set by the driver: devices that ever had memory which is capable of RDMA.
  std::atomic<int> rdma_mask = 0;
  // The process that has the context of each exclusive device. The test may name one too.
  std::array<std::atomic<int>, kMaxDevices> exclusive_owners{};
  std::array<char, 64> failing_function{};
  std::atomic<int> failing_error = 0;
  std::atomic<int> calls_until_failure = 0;

  // Set by the driver.
  std::atomic<unsigned> context_mask = 0;  // Devices that ever had a context.
  std::atomic<std::uint64_t> device_bytes = 0;
  std::atomic<std::uint64_t> allocations = 0;
  std::atomic<std::uint64_t> peer_copies = 0;
};

// Maps the file for the rest of the process's life; with `create`, makes it first.
inline Control* MapControl(const std::string& path, bool create) {
  const gpumemd::UniqueFd file(::open(path.c_str(), O_RDWR | (create ? O_CREAT : 0), 0600));
  if (!file || (create && ::ftruncate(file.get(), sizeof(Control)) != 0)) return nullptr;
  void* data = ::mmap(nullptr, sizeof(Control), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) return nullptr;
  return create ? new (data) Control : static_cast<Control*>(data);
}

}  // namespace fake_cuda
