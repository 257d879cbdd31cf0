// The text files beside weights, which people also save from editors and shells.

#pragma once

#include <string>

#include "common/base/status.h"
#include "common/format/header.h"

namespace gpumemd::format {

// All of a UTF-8 file, without its byte order mark.
inline StatusOr<std::string> ReadText(const Source& source) {
  if (source.size() > kMaxHeaderBytes) {
    return Error(Reason::kBadFile, "it has {} bytes, and a text file may have {}", source.size(),
                 kMaxHeaderBytes);
  }
  ASSIGN_OR_RETURN(const std::string bytes, source.Read(0, source.size()));
  if (const std::size_t zero = bytes.find('\0'); zero != std::string::npos) {
    return Error(Reason::kBadFile,
                 "byte {} is zero, so it is damaged, or is UTF-16 or UTF-32 and must be saved as "
                 "UTF-8",
                 zero);
  }
  return bytes.substr(bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

}  // namespace gpumemd::format
