#include "common/base/small_file.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <system_error>

#include "common/base/bytes.h"
#include "common/base/status.h"
#include "common/base/unique_fd.h"

namespace gpumemd {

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

StatusOr<std::string> CleanToken(std::string token, std::string_view what) {
  // With the rest of a call's metadata, it must fit the 8 KiB that gRPC accepts.
  constexpr std::size_t kMaxTokenBytes = 4096;
  token = std::string(Trim(token));
  if (token.empty()) return Error(Reason::kInvalidArgument, "{} is empty", what);
  if (token.size() > kMaxTokenBytes ||
      !std::ranges::all_of(token, [](char c) { return c > ' ' && c <= '~'; })) {
    return Error(Reason::kInvalidArgument,
                 "{} must be one word of at most {} printable ASCII characters", what,
                 kMaxTokenBytes);
  }
  return token;
}

StatusOr<std::string> ReadToken(const std::string& path) {
  ASSIGN_OR_RETURN(std::string text, ReadSmallFile("the token file", path));
  return CleanToken(std::move(text), "the token in " + Quote(path));
}

}  // namespace gpumemd
