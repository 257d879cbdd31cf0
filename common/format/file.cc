#include "common/format/file.h"

#include "common/base/status.h"

namespace gpumemd::format {

Status AboutPath(std::string_view path, const Status& status) {
  if (status.ok()) return status;
  constexpr std::size_t kLongest = 190;
  if (path.size() <= kLongest) return Annotate(status, Quote(path));
  path.remove_prefix(path.size() - kLongest);
  while (!path.empty() && (path.front() & 0xC0) == 0x80) path.remove_prefix(1);
  return Annotate(status, Quote(Format("...{}", path)));
}

Status ChangedWhileRead() {
  return Error(Reason::kBadFile, "it changed while it was read; load it again once it is complete");
}

}  // namespace gpumemd::format
