// Prints the median milliseconds for a new client to open a bundle on a GPU and map it, in a
// process that has a context. Each round's time goes to standard error.
//
//   open_time ADDRESS NAME

#include <algorithm>
#include <array>
#include <chrono>
#include <iostream>

#include "common/cuda/virtual_memory.h"
#include "common/status.h"
#include "gpumemd/client.h"

namespace gpumemd {
namespace {

// Compares the last bytes of each tensor, read through the mapping and through the daemon.
absl::Status Verify(const Bundle& bundle, const BundleMapping& mapping,
                    const cuda::Driver& driver) {
  alignas(4096) std::array<std::byte, 4096> mapped{};
  RETURN_IF_ERROR(driver.Check(
      driver.MemHostRegister(mapped.data(), mapped.size(), CU_MEMHOSTREGISTER_PORTABLE),
      "pinning"));
  CUstream stream = nullptr;
  RETURN_IF_ERROR(driver.Check(driver.StreamCreate(&stream, CU_STREAM_NON_BLOCKING), "a stream"));
  for (const auto& [name, tensor] : bundle.tensors()) {
    const TensorLayout& layout = tensor.layout;
    const std::uint64_t size = std::min(layout.end_byte() - layout.offset_bytes(), mapped.size());
    if (size == 0) continue;
    const std::uint64_t first = layout.end_byte() - size;
    const std::byte* from = mapping.tensors().at(name).data + (first - layout.offset_bytes());
    RETURN_IF_ERROR(driver.Check(driver.MemcpyAsync(cuda::ToDevicePointer(mapped.data()),
                                                    cuda::ToDevicePointer(from), size, stream),
                                 "copying"));
    RETURN_IF_ERROR(driver.Check(driver.StreamSynchronize(stream), "copying"));
    std::vector<std::byte> expected(size);
    RETURN_IF_ERROR(tensor.buffer.Download(expected, {.offset = first}));
    if (!std::ranges::equal(expected, std::span(mapped).first(size))) {
      return Error(Reason::kDeviceError, "the mapping of {} gave wrong bytes", Quote(name));
    }
  }
  RETURN_IF_ERROR(driver.Check(driver.MemHostUnregister(mapped.data()), "unpinning"));
  return driver.Check(driver.StreamDestroy(stream), "ending a stream");
}

absl::StatusOr<double> OpenOnce(const char* address, const char* name, const cuda::Driver& driver) {
  ASSIGN_OR_RETURN(const Client client, Client::Connect(address));
  const auto start = std::chrono::steady_clock::now();
  ASSIGN_OR_RETURN(const Bundle bundle, client.Open(name));
  ASSIGN_OR_RETURN(const BundleMapping mapping, bundle.Map());
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  RETURN_IF_ERROR(Verify(bundle, mapping, driver));
  return time.count();
}

absl::Status Run(const char* address, const char* name) {
  ASSIGN_OR_RETURN(const cuda::Driver* const driver, cuda::Driver::Load());
  CUcontext context = nullptr;
  RETURN_IF_ERROR(driver->Check(driver->DevicePrimaryCtxRetain(&context, 0), "starting CUDA"));
  std::array<double, 9> times{};
  for (double& time : times) {
    const cuda::ScopedContext current(*driver, context);
    ASSIGN_OR_RETURN(time, OpenOnce(address, name, *driver));
    std::cerr << time << " ms\n";
  }
  driver->DevicePrimaryCtxRelease(0);
  std::ranges::sort(times);
  std::cout << times[times.size() / 2] << '\n';
  return absl::OkStatus();
}

}  // namespace
}  // namespace gpumemd

int main(int argc, char** argv) {
  const absl::Status status = argc == 3
                                  ? gpumemd::Run(argv[1], argv[2])
                                  : absl::InvalidArgumentError("usage: open_time ADDRESS NAME");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
