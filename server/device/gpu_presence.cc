#include "server/device/gpu_presence.h"

#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

namespace gpumemd::server {
namespace {

namespace fs = std::filesystem;

std::optional<std::string> FindEntry(const fs::path& directory, bool (*matches)(const fs::path&)) {
  std::error_code error;
  for (fs::directory_iterator entry(directory, error); entry != fs::directory_iterator();
       entry.increment(error)) {
    if (matches(entry->path())) return entry->path();
  }
  return std::nullopt;
}

// "nvidia0". A container without a GPU may still have "nvidiactl" and "nvidia-uvm".
bool IsGpuDeviceFile(const fs::path& path) {
  constexpr std::string_view kPrefix = "nvidia";
  const std::string name = path.filename();
  return name.starts_with(kPrefix) && absl::ascii_isdigit(name[kPrefix.size()]);
}

bool IsGpuPciFunction(const fs::path& path) {
  const auto read = [&path](const char* name) {
    std::string word;
    std::ifstream(path / name) >> word;
    return word;
  };
  std::error_code unbound;
  const std::string driver = fs::read_symlink(path / "driver", unbound).filename();
  // NVIDIA's display controllers, less those that are set aside for virtual machines.
  return read("vendor") == "0x10de" && read("class").starts_with("0x03") &&
         driver.find("vfio") == std::string::npos && driver != "pci-stub";
}

// A container sees all of the host's PCI functions too, but its /dev is a tmpfs.
bool HasKernelsDeviceDirectory(const std::string& root) {
  bool is_devtmpfs = false;
  std::ifstream mounts(root + "/proc/self/mounts");
  for (std::string line; std::getline(mounts, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    // A later mount covers an earlier one.
    if (fields.size() > 2 && fields[1] == "/dev") is_devtmpfs = fields[2] == "devtmpfs";
  }
  return is_devtmpfs;
}

}  // namespace

std::optional<std::string> FindGpuHardware(const std::string& root) {
  if (auto file = FindEntry(root + "/dev", IsGpuDeviceFile)) return file;
  if (!HasKernelsDeviceDirectory(root)) return std::nullopt;
  return FindEntry(root + "/sys/bus/pci/devices", IsGpuPciFunction);
}

bool HidesAllGpus(const char* visible_devices) {
  if (visible_devices == nullptr) return false;
  const std::string value(absl::StripLeadingAsciiWhitespace(visible_devices));
  return !absl::ascii_isdigit(value[0]) && !value.starts_with("GPU-") && !value.starts_with("MIG-");
}

}  // namespace gpumemd::server
