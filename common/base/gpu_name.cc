#include "common/base/gpu_name.h"

#include "common/base/strings.h"

namespace gpumemd {
namespace {

// In lower case, and with "gpu-" for "mig-".
std::string CanonicalUuid(std::string_view uuid) {
  std::string text = ToLower(uuid);
  if (text.starts_with("mig-")) text.replace(0, 3, "gpu");
  return text;
}

}  // namespace

std::string FormatUuid(std::span<const std::byte, 16> bytes) {
  std::string text;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    if (i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += Hex(static_cast<char>(bytes[i]));
  }
  return text;
}

bool SameUuid(std::string_view name, std::string_view uuid) {
  constexpr std::size_t kBareUuid = 36;
  return (name.size() == kBareUuid || name.size() == uuid.size()) &&
         CanonicalUuid(uuid).ends_with(CanonicalUuid(name));
}

std::string WithGpuPrefix(std::string uuid) {
  if (uuid.starts_with("MIG-")) uuid.replace(0, 3, "GPU");
  return uuid;
}

}  // namespace gpumemd
