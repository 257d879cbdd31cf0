#pragma once

#include <string>

#include "common/base/unique_fd.h"
#include "common/format/file.h"

namespace gpumemd::format {

// `descriptor` is of a regular file. The result's identity is its device, inode, size and times.
StatusOr<OpenFile> AdoptLocalFile(UniqueFd descriptor, std::string path);

}  // namespace gpumemd::format
