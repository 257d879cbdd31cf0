// Prints the median milliseconds to map a new buffer of 8 GiB, in a process that has a context.
//
//   map_time ADDRESS

#include <algorithm>
#include <array>
#include <chrono>
#include <iostream>

#include "common/cuda/virtual_memory.h"
#include "common/size.h"
#include "common/status.h"
#include "gpumemd/client.h"

namespace gpumemd {
namespace {

absl::StatusOr<double> MapOnce(const Client& client, const cuda::Driver& driver) {
  ASSIGN_OR_RETURN(const Buffer buffer, client.Allocate(8 * kGiB));
  RETURN_IF_ERROR(client.Synchronize());
  const auto start = std::chrono::steady_clock::now();
  ASSIGN_OR_RETURN(const Mapping mapping, buffer.Map({.writable = true}));
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;

  const std::uint64_t last = buffer.size() - 1;
  RETURN_IF_ERROR(driver.Check(
      driver.MemsetD8Async(cuda::ToDevicePointer(mapping.data() + last), 0x5A, 1, nullptr),
      "memset"));
  RETURN_IF_ERROR(client.Synchronize());
  ASSIGN_OR_RETURN(const auto found, buffer.Download({.offset = last}));
  if (found[0] != std::byte{0x5A}) return Error(Reason::kDeviceError, "a mapping gave wrong bytes");
  return time.count();
}

absl::Status Run(const char* address) {
  ASSIGN_OR_RETURN(const Client client, Client::Connect(address));
  ASSIGN_OR_RETURN(const cuda::Driver* const driver, cuda::Driver::Load());
  CUcontext context = nullptr;
  RETURN_IF_ERROR(driver->Check(driver->DevicePrimaryCtxRetain(&context, 0), "starting CUDA"));
  const cuda::ScopedContext current(*driver, context);
  std::array<double, 9> times{};
  for (double& time : times) {
    ASSIGN_OR_RETURN(time, MapOnce(client, *driver));
  }
  std::ranges::sort(times);
  std::cout << times[times.size() / 2] << '\n';
  return absl::OkStatus();
}

}  // namespace
}  // namespace gpumemd

int main(int argc, char** argv) {
  const absl::Status status = gpumemd::Run(argc > 1 ? argv[1] : "");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
