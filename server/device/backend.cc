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
#include "server/device/vulkan/vulkan_device.h"
#include "server/log/log.h"

namespace gpumemd::server {
namespace {

absl::StatusOr<std::vector<VisibleGpu>> SelectGpus(const std::vector<VisibleGpu>& visible,
                                                   const std::vector<std::string>& names,
                                                   const std::string& kind) {
  std::vector<DeviceInfo> known;
  known.reserve(visible.size());
  for (const VisibleGpu& gpu : visible) known.push_back({.id = gpu.id, .uuid = gpu.uuid});
  std::vector<VisibleGpu> selected;
  for (const std::string& entry : names) {
    const std::string name(absl::StripAsciiWhitespace(entry));
    const bool is_number = std::ranges::all_of(name, absl::ascii_isdigit);
    ASSIGN_OR_RETURN(const std::size_t index,
                     FindDevice(known, is_number ? fmt::format("{}:{}", kind, name) : name));
    if (std::ranges::find(selected, known[index].id, &VisibleGpu::id) != selected.end()) {
      return Error(Reason::kInvalidArgument, "{} is selected twice", known[index].id);
    }
    selected.push_back(visible[index]);
  }
  return selected;
}

absl::Status AddGpu(const VisibleGpu& gpu, Backend& backend) {
  auto device = gpu.open(backend.fault);
  RETURN_IF_ERROR(Annotate(device.status(), gpu.id));
  if (gpu.exclusive) {
    Log(Level::kWarning,
        "{} is in exclusive compute mode: while the daemon runs, no other process can use it "
        "or map its memory; {}",
        gpu.id, kExclusiveModeRemedy);
  }
  if (const absl::Status kernels = (*device)->CanCopyStrided(); !kernels.ok()) {
    WriteLog(Level::kWarning, MessageOf(kernels));
  } else if (!(*device)->has_packing_kernels()) {
    Log(Level::kInfo, "{} has no packing kernels: the CPU packs its bundles for tiers and peers",
        gpu.id);
  }
  if (!(*device)->info().vmm_export) {
    Log(Level::kWarning,
        "the driver cannot export the memory of {}: clients cannot reach it, and its bundles "
        "outlive the daemon only with --state-dir",
        gpu.id);
  }
  if (!(*device)->info().pins_shared_memory) {
    Log(Level::kWarning,
        "the driver of {} cannot pin memory that processes share: pinned buffers and local "
        "transfers take one more copy",
        gpu.id);
  }
  backend.devices.push_back(*std::move(device));
  return absl::OkStatus();
}

// Adds the GPUs that work, and says why it leaves out each of the others. Exclusive GPUs are a last
// resort, as the daemon's context would shut every other process out of them.
absl::Status AddUsableGpus(std::vector<VisibleGpu> gpus, Backend& backend) {
  std::ranges::stable_sort(gpus, {}, &VisibleGpu::exclusive);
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

// `backend` has its name and reason.
absl::StatusOr<Backend> OpenGpus(Backend backend, const std::vector<VisibleGpu>& visible,
                                 const BackendOptions& options) {
  if (options.gpus.empty()) RETURN_IF_ERROR(AddUsableGpus(visible, backend));
  // Whoever names GPUs means to use them all.
  ASSIGN_OR_RETURN(const auto selected, SelectGpus(visible, options.gpus, backend.name));
  for (const VisibleGpu& gpu : selected) RETURN_IF_ERROR(AddGpu(gpu, backend));
  return backend;
}

absl::StatusOr<Backend> OpenCuda(const BackendOptions& options) {
  ASSIGN_OR_RETURN(const auto visible, ListCudaDevices());
  return OpenGpus({"cuda", "asked for with --backend cuda"}, visible, options);
}

// A software renderer serves if it is named, or if there is nothing else.
absl::StatusOr<Backend> OpenVulkan(const BackendOptions& options) {
  ASSIGN_OR_RETURN(auto visible, ListVulkanDevices(options.cpu_bytes));
  Backend backend{"vulkan", "asked for with --backend vulkan"};
  if (visible.front().is_software) {
    backend.reason += ", which shows only a software renderer";
    Log(Level::kWarning,
        "Vulkan shows no GPU, so a CPU plays one; a GPU needs its driver, and access to /dev/dri");
  } else if (options.gpus.empty()) {
    std::erase_if(visible, std::mem_fn(&VisibleGpu::is_software));
  }
  return OpenGpus(std::move(backend), visible, options);
}

// For a host where CUDA shows no GPU. If it has an NVIDIA GPU all the same, so must the result.
absl::StatusOr<Backend> OpenVulkanInstead(const std::string& no_cuda, bool has_nvidia_gpu,
                                          const BackendOptions& options) {
  if (has_nvidia_gpu && std::getenv("CUDA_VISIBLE_DEVICES") != nullptr) {
    return Error(Reason::kUnsupported, "Vulkan would not keep to CUDA_VISIBLE_DEVICES");
  }
  ASSIGN_OR_RETURN(auto visible, ListVulkanDevices(options.cpu_bytes));
  std::erase_if(visible, std::mem_fn(&VisibleGpu::is_software));
  if (visible.empty()) return Error(Reason::kUnsupported, "Vulkan shows only a software renderer");
  ASSIGN_OR_RETURN(Backend backend,
                   OpenGpus({"vulkan", fmt::format("Vulkan shows {} GPU(s), and CUDA none: {}",
                                                   visible.size(), no_cuda)},
                            visible, options));
  const auto is_served_nvidia = [&backend](const VisibleGpu& gpu) {
    return gpu.is_nvidia && std::ranges::any_of(backend.devices, [&gpu](const auto& device) {
             return device->info().id == gpu.id;
           });
  };
  if (has_nvidia_gpu && std::ranges::none_of(visible, is_served_nvidia)) {
    return Error(Reason::kUnsupported,
                 "Vulkan can use only GPUs of other makers (--backend vulkan takes those)");
  }
  if (has_nvidia_gpu) {
    Log(Level::kWarning, "NVIDIA's GPUs are served through Vulkan, and so cannot be mapped: {}",
        no_cuda);
  }
  return backend;
}

absl::StatusOr<Backend> OpenBest(const BackendOptions& options) {
  const auto visible = ListCudaDevices();
  if (visible.ok()) {
    return OpenGpus({"cuda", fmt::format("the CUDA driver shows {} GPU(s)", visible->size())},
                    *visible, options);
  }
  const std::string no_cuda = MessageOf(visible.status());
  const bool needs_gpu = !options.gpus.empty();
  if (HidesAllGpus(std::getenv("CUDA_VISIBLE_DEVICES"))) {
    if (needs_gpu) return visible.status();
    return Backend{"cpu", fmt::format("no GPU: {}; CUDA_VISIBLE_DEVICES hides all GPUs", no_cuda)};
  }
  if (ReasonOf(visible.status()) != Reason::kUnsupported) return visible.status();

  const std::optional<std::string> nvidia_gpu = FindGpuHardware();
  auto vulkan = OpenVulkanInstead(no_cuda, nvidia_gpu.has_value(), options);
  if (vulkan.ok()) return vulkan;
  const std::string causes = fmt::format("{}; {}", no_cuda, MessageOf(vulkan.status()));
  if (nvidia_gpu) {
    return Error(Reason::kUnsupported, "there is a GPU at {}, but CUDA cannot use it: {}",
                 *nvidia_gpu, causes);
  }
  if (needs_gpu) return MakeError(Reason::kUnsupported, causes);
  return Backend{"cpu", "no GPU: " + causes};
}

absl::StatusOr<Backend> Choose(const BackendOptions& options) {
  using enum BackendChoice;
  if (options.choice == kCpu) {
    if (options.gpus.empty()) return Backend{"cpu", "asked for with --backend cpu"};
    return Error(Reason::kInvalidArgument, "--devices selects GPUs, and --backend cpu uses none");
  }
  const auto open = options.choice == kCuda     ? OpenCuda
                    : options.choice == kVulkan ? OpenVulkan
                                                : OpenBest;
  auto backend = open(options);
  if (backend.ok()) return backend;
  const bool needs_gpu = options.choice != kAuto || !options.gpus.empty();
  return Error(ReasonOf(backend.status()), "no usable GPU: {}{}", MessageOf(backend.status()),
               needs_gpu ? "" : "; to serve host memory only, use --backend cpu");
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
