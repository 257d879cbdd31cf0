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
