// Prints, as JSON, the median microseconds of small work through a daemon, and of the same work by
// the driver in this process. The two take turns.
//
//   small_calls ADDRESS

#include <dlfcn.h>

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <random>

#include "absl/functional/function_ref.h"
#include "common/base/bytes.h"
#include "common/cuda/driver.h"
#include "common/status.h"
#include "gpumemd/client.h"

namespace gpumemd {
namespace {

using Work = absl::FunctionRef<absl::Status()>;

constexpr std::uint64_t kSmallest = 4 * kKiB;
constexpr std::uint64_t kLargest = 64 * kMiB;

// For functions that the daemon has no use for.
template <typename Function>
Function DriverFunction(const char* name) {
  return reinterpret_cast<Function>(::dlsym(::dlopen("libcuda.so.1", RTLD_NOW), name));
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Each turn is a loop of about 20 ms, after which `finish` is timed too.
absl::StatusOr<double> MicrosOfTurn(Work work, Work finish) {
  using Clock = std::chrono::steady_clock;
  RETURN_IF_ERROR(work());
  RETURN_IF_ERROR(finish());
  const auto start = Clock::now();
  int count = 0;
  for (; count < 3 || Clock::now() - start < std::chrono::milliseconds(20); ++count) {
    RETURN_IF_ERROR(work());
  }
  RETURN_IF_ERROR(finish());
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count() / count;
}

class Comparison {
 public:
  Comparison(const Client& client, const cuda::Driver& driver) : client_(client), cuda_(driver) {
    std::mt19937 random(std::random_device{}());
    std::ranges::generate(data_, [&random] { return static_cast<std::byte>(random()); });
  }

  absl::Status Run() {
    RETURN_IF_ERROR(Check(cuda_.StreamCreate(&stream_, CU_STREAM_NON_BLOCKING)));
    for (std::uint64_t size = kSmallest; size <= kLargest; size *= 4) {
      RETURN_IF_ERROR(Allocations("allocate", size));
    }
    ASSIGN_OR_RETURN(const Buffer ours, client_.Allocate(kLargest));
    CUdeviceptr theirs = 0;
    RETURN_IF_ERROR(Check(allocate_(&theirs, kLargest)));
    for (std::uint64_t size = kSmallest; size <= kLargest; size *= size < kMiB ? 4 : 2) {
      RETURN_IF_ERROR(Transfers(ours, theirs, size));
    }
    RETURN_IF_ERROR(QueuedWork(ours, theirs));

    // The driver then has a block to take small allocations from.
    ASSIGN_OR_RETURN(const Buffer other, client_.Allocate(kSmallest));
    RETURN_IF_ERROR(Check(allocate_(&theirs, kSmallest)));
    return Allocations("allocate_beside_another", kSmallest);
  }

  std::string Json() const { return fmt::format("[{}]", fmt::join(results_, ",\n ")); }

 private:
  absl::Status Check(CUresult result) const { return cuda_.Check(result, "the baseline"); }

  absl::Status Compare(std::string_view name, std::uint64_t size, Work ours, Work theirs) {
    constexpr int kTurns = 7;
    std::vector<double> our_times;
    std::vector<double> their_times;
    for (int turn = 0; turn < kTurns; ++turn) {
      ASSIGN_OR_RETURN(our_times.emplace_back(),
                       MicrosOfTurn(ours, [this] { return client_.Synchronize(); }));
      ASSIGN_OR_RETURN(their_times.emplace_back(), MicrosOfTurn(theirs, [this] {
                         return Check(cuda_.StreamSynchronize(stream_));
                       }));
    }
    results_.push_back(
        fmt::format(R"({{"work": "{}", "size": {}, "us": {:.2f}, "driver_us": {:.2f}}})", name,
                    size, Median(our_times), Median(their_times)));
    return absl::OkStatus();
  }

  absl::Status Allocations(std::string_view name, std::uint64_t size) {
    const auto ours = [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const Buffer buffer, client_.Allocate(size));
      return buffer.Release();
    };
    return Compare(name, size, ours, [&] {
      CUdeviceptr memory = 0;
      RETURN_IF_ERROR(Check(allocate_(&memory, size)));
      return Check(free_(memory));
    });
  }

  absl::Status Transfers(const Buffer& ours, CUdeviceptr theirs, std::uint64_t size) {
    const Bytes data = std::span(data_).last(size);
    std::vector<std::byte> our_bytes(size);
    std::vector<std::byte> their_bytes(size);
    const auto until_complete = [this](CUresult queued) {
      RETURN_IF_ERROR(Check(queued));
      return Check(cuda_.StreamSynchronize(stream_));
    };
    RETURN_IF_ERROR(Compare(
        "upload", size, [&] { return ours.Upload(data); },
        [&] { return until_complete(upload_(theirs, data.data(), size, stream_)); }));
    RETURN_IF_ERROR(Compare(
        "download", size, [&] { return ours.Download(our_bytes); },
        [&] { return until_complete(download_(their_bytes.data(), theirs, size, stream_)); }));
    return Verify(std::ranges::equal(our_bytes, data) && our_bytes == their_bytes);
  }

  absl::Status QueuedWork(const Buffer& ours, CUdeviceptr theirs) {
    constexpr std::uint8_t kValue = 0x5A;
    RETURN_IF_ERROR(Compare(
        "memset", kSmallest, [&] { return ours.Memset(kValue, {.size = kSmallest}); },
        [&] { return Check(cuda_.MemsetD8Async(theirs, kValue, kSmallest, stream_)); }));
    RETURN_IF_ERROR(Compare(
        "copy", kSmallest,
        [&] { return ours.CopyFrom(ours, {.offset = kSmallest, .size = kSmallest}); },
        [&] { return Check(cuda_.MemcpyAsync(theirs + kSmallest, theirs, kSmallest, stream_)); }));
    std::vector<std::byte> found(2 * kSmallest);
    RETURN_IF_ERROR(ours.Download(found));
    return Verify(found == std::vector(found.size(), std::byte{kValue}));
  }

  static absl::Status Verify(bool right) {
    if (right) return absl::OkStatus();
    return Error(Reason::kDeviceError, "the work gave wrong bytes");
  }

  const Client& client_;
  const cuda::Driver& cuda_;
  const PFN_cuMemAlloc_v3020 allocate_ = DriverFunction<PFN_cuMemAlloc_v3020>("cuMemAlloc_v2");
  const PFN_cuMemFree_v3020 free_ = DriverFunction<PFN_cuMemFree_v3020>("cuMemFree_v2");
  const PFN_cuMemcpyHtoDAsync_v3020 upload_ =
      DriverFunction<PFN_cuMemcpyHtoDAsync_v3020>("cuMemcpyHtoDAsync_v2");
  const PFN_cuMemcpyDtoHAsync_v3020 download_ =
      DriverFunction<PFN_cuMemcpyDtoHAsync_v3020>("cuMemcpyDtoHAsync_v2");
  CUstream stream_ = nullptr;
  std::vector<std::byte> data_ = std::vector<std::byte>(kLargest);
  std::vector<std::string> results_;
};

absl::StatusOr<std::string> Measure(const char* address) {
  ASSIGN_OR_RETURN(const cuda::Driver* driver, cuda::Driver::Load());
  ASSIGN_OR_RETURN(CUcontext context, driver->RetainContext(0));
  const cuda::ScopedContext current(*driver, context);
  ASSIGN_OR_RETURN(const Client client, Client::Connect(address));
  Comparison comparison(client, *driver);
  RETURN_IF_ERROR(comparison.Run());
  return comparison.Json();
}

}  // namespace
}  // namespace gpumemd

int main(int argc, char** argv) {
  const absl::StatusOr<std::string> json = gpumemd::Measure(argc > 1 ? argv[1] : "");
  if (!json.ok()) {
    std::cerr << json.status() << '\n';
    return EXIT_FAILURE;
  }
  std::cout << *json << '\n';
  return EXIT_SUCCESS;
}
