#include "client/core/small_file.h"

#include <fcntl.h>

#include <array>
#include <system_error>

#include "common/base/bytes.h"
#include "common/base/status.h"
#include "common/base/unique_fd.h"

namespace gpumemd::core {

StatusOr<std::string> ReadSmallFile(std::string_view what, const std::string& path) {
  // Several times any system's bundle of authorities.
  constexpr std::size_t kMaxBytes = 4 * kMiB;
  const auto unreadable = [&](int error) {
    return Error(Reason::kInvalidArgument, "cannot read {} {}: {}", what, Quote(path),
                 std::system_category().message(error));
  };
  const UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return unreadable(errno);
  std::string text;
  std::array<char, 4096> part{};
  while (text.size() <= kMaxBytes) {
    const ssize_t count = TEMP_FAILURE_RETRY(::read(file.get(), part.data(), part.size()));
    if (count < 0) return unreadable(errno);
    if (count == 0) return text;
    text.append(part.data(), count);
  }
  return unreadable(EFBIG);
}

}  // namespace gpumemd::core
