// The driver, the GPUs and the limits of this host.

#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>
#include <span>

#include "absl/strings/str_split.h"
#include "client/cli/doctor/checks.h"
#include "common/device_name.h"
#include "common/size.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

// What the daemon pins for its own staging.
constexpr std::uint64_t kLeastMemlockBytes = 128 * kMiB;

constexpr const char* kRaiseMemlock =
    "raise the daemon's limit: LimitMEMLOCK=infinity in systemd, --ulimit memlock=-1 in Docker, "
    "or `ulimit -l unlimited` in its shell.";

std::string AdviseOnDriver() {
  if (!BuiltWithCuda()) {
    return "To map a GPU's memory, build on a host with the CUDA Toolkit or a GPU, or install the "
           "packages of scripts/package.";
  }
  constexpr const char* kControl = "/dev/nvidiactl";
  if (::access(kControl, F_OK) == 0 && ::access(kControl, R_OK | W_OK) != 0) {
    return "Let this user read and write /dev/nvidia*, usually through the group video.";
  }
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    return fmt::format("CUDA_VISIBLE_DEVICES is {}: unset it, or add the GPU's UUID.",
                       Quote(visible));
  }
  return "To use a GPU, install NVIDIA's driver so that nvidia-smi lists it. Give a container the "
         "daemon's GPUs with --gpus or NVIDIA_VISIBLE_DEVICES.";
}

std::vector<DeviceInfo> DaemonGpus(const std::optional<Client>& client) {
  if (!client) return {};
  auto devices = client->ListDevices().value_or(std::vector<DeviceInfo>());
  std::erase_if(devices, [](const DeviceInfo& device) { return device.is_cpu(); });
  return devices;
}

// A GPU whose kernels have not loaded refuses every plan that has something to copy.
void CheckKernels(const Client& client, const DeviceInfo& gpu, Findings& findings) {
  const CopyLayout one_byte{.element_bytes = 1, .devices = {gpu.id}};
  const absl::Status status =
      client.CreateCopyPlan({.destination = one_byte, .source = one_byte}).status();
  if (status.ok()) {
    findings.push_back(Finding::Ok("kernels", gpu.id + " runs copy plans"));
  } else if (ReasonOf(status) == Reason::kUnsupported) {
    findings.push_back(Finding::Problem(
        "kernels", MessageOf(status),
        "Remove that cause on the daemon's host, and restart gpumemd. Until then no tensor on this "
        "GPU can change its layout."));
  }
}

void CheckVulkanDriver(const DeviceInfo& gpu, Findings& findings) {
  findings.push_back(Finding::Ok("driver", fmt::format("{} has {}", gpu.id, gpu.driver)));
  if (!gpu.vmm_export) {
    findings.push_back(Finding::Warning(
        "driver", fmt::format("it cannot export the memory of {}", gpu.id),
        "Clients cannot import that, and the keeper cannot keep it: use --state-dir."));
  }
  if (!gpu.pins_shared_memory) {
    findings.push_back(Finding::Warning(
        "driver", fmt::format("it cannot pin shared memory for {}", gpu.id),
        "Nothing needs doing: pinned buffers and local transfers take one more copy."));
  }
}

}  // namespace

void CheckGpus(const std::optional<Client>& client, bool is_local, Findings& findings) {
  const std::vector<DeviceInfo> served = DaemonGpus(client);
  if (client && client->info().backend == "vulkan") {
    for (const DeviceInfo& gpu : served) CheckVulkanDriver(gpu, findings);
    return;
  }
  const auto visible = VisibleGpus();
  if (visible.ok()) {
    findings.push_back(Finding::Ok("driver", fmt::format("CUDA shows {} GPU(s)", visible->size())));
  } else if (!is_local) {
    findings.push_back(Finding::Ok("driver", "a client over TCP needs none"));
  } else {
    const auto report = served.empty() ? Finding::Warning : Finding::Problem;
    findings.push_back(report("driver", MessageOf(visible.status()), AdviseOnDriver()));
  }
  if (!client || !is_local || !visible.ok()) return;

  if (served.empty() && !visible->empty()) {
    findings.push_back(
        Finding::Warning("gpus", "the daemon uses no GPU: " + client->info().backend_reason,
                         "Start it with --backend cuda, which fails with the cause if it cannot."));
  }
  for (const DeviceInfo& gpu : served) {
    const auto here = std::ranges::find_if(
        *visible, [&gpu](const LocalGpu& local) { return SameUuid(gpu.uuid, local.uuid); });
    const std::string name = fmt::format("the daemon's {} ({})", gpu.id, gpu.uuid);
    if (here == visible->end()) {
      findings.push_back(Finding::Problem(
          "gpus", name + " is hidden from this process, which cannot map it", AdviseOnDriver()));
    } else if (here->exclusive) {
      findings.push_back(Finding::Problem(
          "gpus", name + " is in exclusive compute mode, so only the daemon can use it",
          fmt::format("To let workers in, {}.", kExclusiveModeRemedy)));
    } else {
      findings.push_back(
          Finding::Ok("gpus", fmt::format("{} is cuda:{} here", name, here - visible->begin())));
    }
  }
}

void CheckDaemonGpus(const Client& client, Findings& findings) {
  const std::vector<std::string> parts =
      absl::StrSplit(client.info().backend_reason, std::string(kLeftOutMarker));
  for (const std::string& cause : std::span(parts).subspan(1)) {
    findings.push_back(Finding::Warning(
        "gpus", "the daemon left out " + cause,
        "Remove that cause and restart gpumemd, or name the GPUs to use with its --devices."));
  }
  for (const DeviceInfo& gpu : DaemonGpus(client)) CheckKernels(client, gpu, findings);
}

void CheckMemlock(const std::optional<Client>& client, Findings& findings) {
  // Most drivers pin without regard to the limit, so only trying tells.
  if (client && client->info().role != Role::kReadOnly) {
    const absl::Status pinned = client->Allocate(kMiB, {.pinned = true}).status();
    if (pinned.ok()) {
      findings.push_back(Finding::Ok("memlock", "the daemon gives out pinned memory"));
    } else if (ReasonOf(pinned) == Reason::kPinningRefused) {
      findings.push_back(Finding::Problem("memlock", MessageOf(pinned),
                                          std::string("Free host memory, or ") + kRaiseMemlock));
    } else {
      findings.push_back(Finding::Warning(
          "memlock", MessageOf(pinned),
          "Local transfers are slower without pinned memory: raise the daemon's --pinned-limit, or "
          "the tenant's pinned_quota."));
    }
    return;
  }
  rlimit limit{};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  const std::string text =
      fmt::format("the limit here is {}",
                  limit.rlim_cur == RLIM_INFINITY ? "none" : FormatSize(limit.rlim_cur));
  findings.push_back(
      client || limit.rlim_cur >= kLeastMemlockBytes
          ? Finding::Ok("memlock", text)
          : Finding::Warning("memlock", text,
                             std::string("If gpumemd cannot pin memory, ") + kRaiseMemlock));
}

}  // namespace gpumemd::cli
