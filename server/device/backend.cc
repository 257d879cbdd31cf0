#include "server/device/backend.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "common/device_name.h"
#include "common/status.h"
#include "server/device/cpu/cpu_device.h"
#include "server/device/cuda/cuda_device.h"
#include "server/device/gpu_presence.h"
#include "server/log/log.h"

namespace gpumemd::server {
namespace {

absl::StatusOr<std::vector<VisibleGpu>> SelectGpus(const std::vector<VisibleGpu>& visible,
                                                   const std::vector<std::string>& names) {
  std::vector<DeviceInfo> known;
  known.reserve(visible.size());
  for (const VisibleGpu& gpu : visible) known.push_back({.id = gpu.id, .uuid = gpu.uuid});
  std::vector<VisibleGpu> selected;
  for (const std::string& entry : names) {
    const std::string name(absl::StripAsciiWhitespace(entry));
    const bool is_number = std::ranges::all_of(name, absl::ascii_isdigit);
    ASSIGN_OR_RETURN(const std::size_t index, FindDevice(known, is_number ? "cuda:" + name : name));
    if (std::ranges::find(selected, known[index].id, &VisibleGpu::id) != selected.end()) {
      return Error(Reason::kInvalidArgument, "{} is selected twice", known[index].id);
    }
    selected.push_back(visible[index]);
  }
  return selected;
}

absl::Status AddGpu(const VisibleGpu& gpu, Backend& backend) {
  auto device = OpenCudaDevice(gpu.ordinal, backend.fault);
  RETURN_IF_ERROR(Annotate(device.status(), gpu.id));
  if (gpu.exclusive) {
    Log(Level::kWarning,
        "{} is in exclusive compute mode: while the daemon runs, no other process can use it "
        "or map its memory; {}",
        gpu.id, kExclusiveModeRemedy);
  }
  if (const absl::Status kernels = (*device)->CanRunKernels(); !kernels.ok()) {
    WriteLog(Level::kWarning, MessageOf(kernels));
  }
  backend.devices.push_back(*std::move(device));
  return absl::OkStatus();
}

// Adds the GPUs that work, and says why it leaves out each of the others. Exclusive GPUs are a last
// resort, as the daemon's context would shut every other process out of them.
absl::Status AddUsableGpus(std::vector<VisibleGpu> gpus, Backend& backend) {
  std::ranges::sort(gpus, {},
                    [](const VisibleGpu& gpu) { return std::pair(gpu.exclusive, gpu.ordinal); });
  std::vector<std::string> causes;
  bool has_shared_gpu = false;
  for (const VisibleGpu& gpu : gpus) {
    if (gpu.exclusive && has_shared_gpu) {
      causes.push_back(gpu.id +
                       ": it is in exclusive compute mode, so the daemon would shut all other "
                       "processes out of it (--devices takes it anyway)");
    } else if (const absl::Status status = AddGpu(gpu, backend); !status.ok()) {
      causes.push_back(MessageOf(status));
    } else {
      has_shared_gpu = !gpu.exclusive;
    }
  }
  if (backend.devices.empty()) return MakeError(Reason::kDeviceError, absl::StrJoin(causes, "; "));
  for (const std::string& cause : causes) {
    Log(Level::kWarning, "left out {}", cause);
    backend.reason += fmt::format("{}{}", kLeftOutMarker, cause);
  }
  return absl::OkStatus();
}

absl::StatusOr<Backend> OpenCuda(const std::vector<VisibleGpu>& visible,
                                 const BackendOptions& options) {
  Backend backend{.name = "cuda"};
  backend.reason = options.choice == BackendChoice::kCuda
                       ? "asked for with --backend cuda"
                       : fmt::format("the CUDA driver shows {} GPU(s)", visible.size());
  if (options.gpus.empty()) RETURN_IF_ERROR(AddUsableGpus(visible, backend));
  // Whoever names GPUs means to use them all.
  ASSIGN_OR_RETURN(const auto selected, SelectGpus(visible, options.gpus));
  for (const VisibleGpu& gpu : selected) RETURN_IF_ERROR(AddGpu(gpu, backend));
  return backend;
}

// Succeeds if CUDA's `failure` to list any GPU means that this process is meant to have none.
absl::Status ExpectNoGpu(const absl::Status& failure) {
  if (HidesAllGpus(std::getenv("CUDA_VISIBLE_DEVICES"))) return absl::OkStatus();
  if (ReasonOf(failure) != Reason::kUnsupported) return failure;
  const std::optional<std::string> gpu = FindGpuHardware();
  return gpu ? Annotate(failure, fmt::format("there is a GPU at {}, but CUDA cannot use it", *gpu))
             : absl::OkStatus();
}

absl::StatusOr<Backend> Choose(const BackendOptions& options) {
  if (options.choice == BackendChoice::kCpu) {
    if (!options.gpus.empty()) {
      return Error(Reason::kInvalidArgument, "--devices selects GPUs, and --backend cpu uses none");
    }
    return Backend{.name = "cpu", .reason = "asked for with --backend cpu"};
  }
  const bool needs_gpu = options.choice == BackendChoice::kCuda || !options.gpus.empty();
  const auto visible = ListCudaDevices();
  auto cuda = visible.ok() ? OpenCuda(*visible, options) : visible.status();
  if (cuda.ok()) return cuda;
  if (needs_gpu) return Annotate(cuda.status(), "no usable GPU");
  const absl::Status failure = visible.ok() ? cuda.status() : ExpectNoGpu(visible.status());
  if (failure.ok()) return Backend{.name = "cpu", .reason = "no GPU: " + MessageOf(cuda.status())};
  return Error(ReasonOf(failure), "no usable GPU: {}; to serve host memory only, use --backend cpu",
               MessageOf(failure));
}

}  // namespace

absl::StatusOr<Backend> OpenBackend(const BackendOptions& options) {
  ASSIGN_OR_RETURN(Backend backend, Choose(options));
  const std::uint64_t share = options.cpu_bytes / options.cpu_devices / kBlockBytes * kBlockBytes;
  const auto limiter = std::make_shared<HostMemoryLimiter>();
  for (int index = 0; index < options.cpu_devices; ++index) {
    backend.devices.push_back(MakeCpuDevice(index, share, limiter));
  }
  return backend;
}

}  // namespace gpumemd::server
