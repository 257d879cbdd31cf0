// Prints, as JSON, the median milliseconds that mapping takes in a process that has a context.
//
//   map_time ADDRESS           a new buffer of 8 GiB, and the driver's calls for that alone
//   map_time ADDRESS BUNDLE    a bundle on a GPU, which a new client opens first

#include <algorithm>
#include <array>
#include <chrono>
#include <iostream>

#include "absl/functional/function_ref.h"
#include "common/cuda/virtual_memory.h"
#include "common/size.h"
#include "common/status.h"
#include "gpumemd/client.h"

namespace gpumemd {
namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr std::uint64_t kBufferBytes = 8 * kGiB;

// The daemon frees the last round's buffer in the background, which would hold up the driver.
absl::Status AwaitFrees(const Client& client, const std::string& device) {
  while (true) {
    ASSIGN_OR_RETURN(const Usage usage, client.GetUsage());
    if (usage.devices.at(device).cached_bytes == 0) return absl::OkStatus();
  }
}

absl::StatusOr<Milliseconds> MapBuffer(const Client& client, const cuda::Driver& driver) {
  ASSIGN_OR_RETURN(const Buffer buffer, client.Allocate(kBufferBytes));
  RETURN_IF_ERROR(AwaitFrees(client, buffer.device()));
  RETURN_IF_ERROR(client.Synchronize());
  const auto start = Clock::now();
  ASSIGN_OR_RETURN(const Mapping mapping, buffer.Map({.writable = true}));
  const Milliseconds time = Clock::now() - start;

  const std::uint64_t last = buffer.size() - 1;
  RETURN_IF_ERROR(driver.Check(
      driver.MemsetD8Async(cuda::ToDevicePointer(mapping.data() + last), 0x5A, 1, nullptr),
      "memset"));
  RETURN_IF_ERROR(client.Synchronize());
  ASSIGN_OR_RETURN(const auto found, buffer.Download({.offset = last}));
  if (found[0] != std::byte{0x5A}) return Error(Reason::kDeviceError, "a mapping gave wrong bytes");
  return time;
}

absl::StatusOr<Milliseconds> MapByDriverAlone(const cuda::Driver& driver) {
  using cuda::PhysicalMemory;
  ASSIGN_OR_RETURN(const auto memory,
                   PhysicalMemory::Create(driver, 0, kBufferBytes, {.exportable = true}));
  const auto start = Clock::now();
  ASSIGN_OR_RETURN(const UniqueFd descriptor, memory->Export());
  ASSIGN_OR_RETURN(const auto imported, PhysicalMemory::Import(driver, descriptor.get()));
  ASSIGN_OR_RETURN(const auto range, cuda::AddressRange::Reserve(driver, kBufferBytes));
  RETURN_IF_ERROR(range->Map(*imported));
  RETURN_IF_ERROR(range->Grant(0, /*writable=*/true));
  return Milliseconds(Clock::now() - start);
}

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

absl::StatusOr<Milliseconds> MapBundle(const char* address, const char* name,
                                       const cuda::Driver& driver) {
  ASSIGN_OR_RETURN(const Client client, Client::Connect(address));
  const auto start = Clock::now();
  ASSIGN_OR_RETURN(const Bundle bundle, client.Open(name));
  ASSIGN_OR_RETURN(const BundleMapping mapping, bundle.Map());
  const Milliseconds time = Clock::now() - start;
  RETURN_IF_ERROR(Verify(bundle, mapping, driver));
  return time;
}

absl::StatusOr<double> Median(absl::FunctionRef<absl::StatusOr<Milliseconds>()> work) {
  std::array<Milliseconds, 9> times{};
  for (Milliseconds& time : times) {
    ASSIGN_OR_RETURN(time, work());
  }
  std::ranges::sort(times);
  return times[times.size() / 2].count();
}

absl::StatusOr<std::string> Measure(const char* address, const char* bundle) {
  ASSIGN_OR_RETURN(const cuda::Driver* const driver, cuda::Driver::Load());
  CUcontext context = nullptr;
  RETURN_IF_ERROR(driver->Check(driver->DevicePrimaryCtxRetain(&context, 0), "starting CUDA"));
  const cuda::ScopedContext current(*driver, context);
  if (bundle != nullptr) {
    ASSIGN_OR_RETURN(const double ours,
                     Median([&] { return MapBundle(address, bundle, *driver); }));
    return fmt::format(R"({{"ms": {}}})", ours);
  }
  ASSIGN_OR_RETURN(const double alone, Median([&] { return MapByDriverAlone(*driver); }));
  ASSIGN_OR_RETURN(const Client client, Client::Connect(address));
  ASSIGN_OR_RETURN(const double ours, Median([&] { return MapBuffer(client, *driver); }));
  return fmt::format(R"({{"ms": {}, "driver_ms": {}}})", ours, alone);
}

}  // namespace
}  // namespace gpumemd

int main(int argc, char** argv) {
  const auto json = gpumemd::Measure(argc > 1 ? argv[1] : "", argc > 2 ? argv[2] : nullptr);
  if (!json.ok()) {
    std::cerr << json.status().message() << '\n';
    return 1;
  }
  std::cout << *json << '\n';
}
