#include "server/config/flag_values.h"

#include <grp.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <optional>

#include "absl/strings/numbers.h"
#include "common/base/address.h"
#include "common/fields.h"
#include "common/size.h"
#include "common/spelling.h"
#include "common/status.h"
#include "server/device/device.h"

namespace gpumemd::server {
namespace {

absl::Status Invalid(std::string_view text, std::string_view expected) {
  return Error(Reason::kInvalidArgument, "{} is not {}", Quote(text), expected);
}

template <typename T>
std::optional<T> ReadNumber(const std::string& text, int base = 10) {
  T number = 0;
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, number, base);
  return error == std::errc() && rest == end ? std::optional(number) : std::nullopt;
}

bool IsLimit(std::string_view name) {
#define GPUMEMD_NAME(field) #field,
  constexpr auto kNames = std::to_array<std::string_view>({GPUMEMD_LIMITS_FIELDS(GPUMEMD_NAME)});
#undef GPUMEMD_NAME
  return std::ranges::find(kNames, name) != kNames.end();
}

}  // namespace

absl::StatusOr<std::uint64_t> ParseBlocks(const std::string& text) {
  ASSIGN_OR_RETURN(const std::uint64_t size, ParseSize(text));
  if (size >= kBlockBytes) return size;
  return Error(Reason::kInvalidArgument, "{} is less than one block of {}", FormatSize(size),
               FormatSize(kBlockBytes));
}

absl::StatusOr<std::chrono::seconds> ParseSeconds(const std::string& text) {
  constexpr std::uint64_t kMost = 1'000'000'000;
  const std::uint64_t seconds = ParseNumber(text).value_or(UINT64_MAX);
  if (seconds <= kMost) return std::chrono::seconds(seconds);
  return Error(Reason::kInvalidArgument, "{} is not a whole number of seconds up to {}",
               Quote(text), kMost);
}

absl::StatusOr<std::chrono::milliseconds> ParseTimeout(const std::string& text) {
  double seconds = 0;
  if (absl::SimpleAtod(text, &seconds) && seconds >= 0.1 && seconds <= 86'400) {
    return std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
  }
  return Invalid(text, "a number of seconds from 0.1 to 86400");
}

absl::StatusOr<mode_t> ParseMode(const std::string& text) {
  if (const auto mode = ReadNumber<mode_t>(text, 8); mode && *mode <= 0777) return *mode;
  return Invalid(text, "an octal mode such as 660");
}

absl::StatusOr<gid_t> ParseGroup(const std::string& text) {
  if (const group* found = ::getgrnam(text.c_str())) return found->gr_gid;
  if (const auto number = ReadNumber<gid_t>(text)) return *number;
  return Invalid(text, "the name or number of a group");
}

absl::StatusOr<std::string> ParseTcpAddress(const std::string& text) {
  const absl::StatusOr<Address> address = Address::Parse(text);
  if (!address.ok() || address->is_unix()) return Invalid(text, "HOST:PORT");
  return text;
}

absl::StatusOr<std::string> ParsePath(const std::string& text) {
  if (text.empty()) return Invalid(text, "a path");
  return text;
}

absl::Status SetLimit(const std::string& text, Limits& limits) {
  const std::map<std::string, std::uint64_t*> settable = {
      {"bookkeeping_bytes", &limits.bookkeeping_bytes},
      {"bundle_tensors", &limits.bundle_tensors},
      {"bundles", &limits.bundles},
      {"calls_in_flight", &limits.calls_in_flight},
      {"claims", &limits.claims},
      {"events", &limits.events},
      {"exports", &limits.exports},
      {"handles", &limits.handles},
      {"leases", &limits.leases},
      {"manifest_bytes", &limits.manifest_bytes},
      {"plans", &limits.plans},
      {"streams", &limits.streams}};
  const std::size_t equals = text.find('=');
  if (equals == std::string::npos) return Invalid(text, "NAME=N");
  const std::string name = text.substr(0, equals);
  if (!settable.contains(name)) {
    return MakeError(Reason::kInvalidArgument, IsLimit(name) ? "the limit " + name + " is fixed"
                                                             : UnknownKey(name, KeysOf(settable)));
  }
  const std::string value = text.substr(equals + 1);
  const std::uint64_t limit =
      name.ends_with("_bytes") ? ParseSize(value).value_or(0) : ParseNumber(value).value_or(0);
  if (limit == 0) return Invalid(value, "a whole number above zero");
  *settable.at(name) = limit;
  return absl::OkStatus();
}

}  // namespace gpumemd::server
