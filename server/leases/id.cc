#include "server/leases/id.h"

#include <sys/random.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <system_error>

#include "common/status.h"

namespace gpumemd::server {
namespace {

// A kind, a dash, and four 64-bit words in hexadecimal.
constexpr std::size_t kPrefix = 2;
constexpr std::size_t kWordDigits = 16;
using Words = std::array<std::uint64_t, 4>;
constexpr std::size_t kLength = kPrefix + (std::tuple_size_v<Words> * kWordDigits);

constexpr std::string_view kDigits = "0123456789abcdef";

// Parses eight digits at a time. Every call has two ids or more, and a loop over single digits
// would take a tenth of the time of a call through a ring.
bool ParseWords(std::string_view text, Words& words) {
  static_assert(std::endian::native == std::endian::little);
  constexpr std::uint64_t kEach = 0x0101010101010101;
  std::uint64_t wrong = 0;
  for (std::size_t half = 0; half < 2 * words.size(); ++half) {
    std::uint64_t digits = 0;
    std::memcpy(&digits, &text[half * sizeof digits], sizeof digits);
    std::uint64_t values =
        ((digits & (0xF * kEach)) + (9 * ((digits >> 6) & kEach))) & (0xF * kEach);
    // The characters are valid if printing their values gives them back.
    const std::uint64_t letters = ((values + (6 * kEach)) >> 4) & kEach;
    wrong |= digits ^ (values + ('0' * kEach) + (('a' - '0' - 10) * letters));
    values = ((values << 4) | (values >> 8)) & 0x00FF00FF00FF00FF;
    values = ((values << 8) | (values >> 16)) & 0x0000FFFF0000FFFF;
    words[half / 2] = (words[half / 2] << 32) | (((values << 16) | (values >> 32)) & 0xFFFFFFFF);
  }
  return wrong == 0;
}

}  // namespace

std::string_view KindName(Id::Kind kind) {
  switch (kind) {
    case Id::Kind::kLease:
      return "lease token";
    case Id::Kind::kHandle:
      return "handle";
    case Id::Kind::kStream:
      return "stream";
    case Id::Kind::kEvent:
      return "event";
    case Id::Kind::kTicket:
      return "ticket";
    case Id::Kind::kPlan:
      return "plan";
    case Id::Kind::kClaim:
      return "claim";
  }
  return "id";
}

absl::StatusOr<Id> Id::Parse(std::string_view text, Kind kind, std::uint64_t instance) {
  if (text.empty()) return Error(Reason::kInvalidArgument, "the {} is missing", KindName(kind));
  Words words{};
  if (text.size() != kLength || text[1] != '-' || !ParseWords(text.substr(kPrefix), words)) {
    return Error(Reason::kInvalidArgument, "the {} is not one that gpumemd made", KindName(kind));
  }
  if (const auto found = static_cast<Kind>(text[0]); found != kind) {
    return Error(Reason::kInvalidArgument, "wrong kind of id: expected {}, found {}",
                 KindName(kind), KindName(found));
  }
  if (words[0] != instance) {
    return MakeError(Reason::kOtherDaemon,
                     fmt::format("the {} is from another daemon, or from before this one restarted "
                                 "(it names instance {:016x}; this is {:016x}){}",
                                 KindName(kind), words[0], instance,
                                 kind == Kind::kLease ? "; reconnect to get a new one" : ""));
  }
  return Id{kind, instance, words[1], absl::MakeUint128(words[2], words[3])};
}

std::string Id::ToString() const {
  std::string text(kLength, '-');
  text[0] = static_cast<char>(kind);
  char* digit = &text[kPrefix];
  for (const std::uint64_t word :
       {instance, lease, absl::Uint128High64(secret), absl::Uint128Low64(secret)}) {
    for (int shift = 60; shift >= 0; shift -= 4) *digit++ = kDigits[(word >> shift) & 0xF];
  }
  return text;
}

Secret SecretSource::Next() {
  if (left_ == 0) {
    if (TEMP_FAILURE_RETRY(::getrandom(buffer_.data(), sizeof buffer_, 0)) != sizeof buffer_) {
      throw std::system_error(errno, std::system_category(), "getrandom");
    }
    left_ = buffer_.size();
  }
  return buffer_.at(--left_);
}

}  // namespace gpumemd::server
