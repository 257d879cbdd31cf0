#include "server/leases/id.h"

#include <sys/random.h>
#include <unistd.h>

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

// Batches parse and print ids by the million; the general routines took a tenth of their time.
bool ParseWords(std::string_view text, Words& words) {
  bool valid = true;
  for (std::size_t i = 0; i < words.size(); ++i) {
    std::uint64_t word = 0;  // A local stays in a register; `words` might alias the text.
    for (const char digit : text.substr(i * kWordDigits, kWordDigits)) {
      valid &= static_cast<unsigned>(digit - '0') < 10 || static_cast<unsigned>(digit - 'a') < 6;
      word = (word << 4) | ((digit & 0xFU) + (9 * ((digit >> 6) & 1U)));
    }
    words[i] = word;
  }
  return valid;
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
