#include "server/device/backend.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/ascii.h"
#include "common/device_name.h"
#include "common/status.h"
#include "server/device/cpu/cpu_device.h"
#include "server/device/cuda/cuda_device.h"

namespace gpumemd::server {
namespace {

absl::StatusOr<std::vector<int>> SelectOrdinals(const std::vector<DeviceInfo>& present,
                                                const std::vector<std::string>& wanted) {
  std::vector<int> ordinals(wanted.empty() ? present.size() : 0);
  std::iota(ordinals.begin(), ordinals.end(), 0);
  for (const std::string& entry : wanted) {
    const std::string name(absl::StripAsciiWhitespace(entry));
    const bool is_number = std::ranges::all_of(name, absl::ascii_isdigit);
    ASSIGN_OR_RETURN(const std::size_t index,
                     FindDevice(present, is_number ? "cuda:" + name : name));
    if (std::ranges::find(ordinals, index) != ordinals.end()) {
      return Error(Reason::kInvalidArgument, "{} is selected twice", present[index].id);
    }
    ordinals.push_back(static_cast<int>(index));
  }
  return ordinals;
}

absl::StatusOr<Backend> OpenCuda(const BackendOptions& options) {
  ASSIGN_OR_RETURN(const auto present, ListCudaDevices());
  ASSIGN_OR_RETURN(const auto ordinals, SelectOrdinals(present, options.gpus));
  Backend backend{.name = "cuda"};
  backend.reason = options.choice == BackendChoice::kCuda
                       ? "asked for with --backend cuda"
                       : fmt::format("the CUDA driver shows {} GPU(s)", present.size());
  for (const int ordinal : ordinals) {
    auto device = OpenCudaDevice(ordinal, backend.fault);
    RETURN_IF_ERROR(Annotate(device.status(), present[ordinal].id));
    backend.devices.push_back(*std::move(device));
  }
  return backend;
}

absl::StatusOr<Backend> Choose(const BackendOptions& options) {
  if (options.choice == BackendChoice::kCpu) {
    if (!options.gpus.empty()) {
      return Error(Reason::kInvalidArgument, "--devices selects GPUs, and --backend cpu uses none");
    }
    return Backend{.name = "cpu", .reason = "asked for with --backend cpu"};
  }
  auto cuda = OpenCuda(options);
  if (cuda.ok()) return cuda;
  // Whoever names GPUs means to use them.
  if (options.choice == BackendChoice::kCuda || !options.gpus.empty()) {
    return Annotate(cuda.status(), "no usable GPU");
  }
  return Backend{.name = "cpu", .reason = "no usable GPU: " + MessageOf(cuda.status())};
}

}  // namespace

absl::StatusOr<Backend> OpenBackend(const BackendOptions& options) {
  ASSIGN_OR_RETURN(Backend backend, Choose(options));
  const std::uint64_t share = options.cpu_bytes / options.cpu_devices / kBlockBytes * kBlockBytes;
  for (int index = 0; index < options.cpu_devices; ++index) {
    backend.devices.push_back(MakeCpuDevice(index, share));
  }
  return backend;
}

}  // namespace gpumemd::server
