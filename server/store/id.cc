#include "server/store/id.h"

#include <sys/random.h>
#include <unistd.h>

#include <charconv>
#include <system_error>

#include "common/status.h"

namespace gpumemd::server {
namespace {

// A kind, a dash, and four 64-bit words in hexadecimal.
constexpr std::size_t kPrefix = 2;
constexpr std::size_t kWordDigits = 16;
using Words = std::array<std::uint64_t, 4>;
constexpr std::size_t kLength = kPrefix + (std::tuple_size_v<Words> * kWordDigits);

bool ParseWords(std::string_view text, Words& words) {
  const char* next = text.data();
  for (std::uint64_t& word : words) {
    const char* end = next + kWordDigits;
    next = std::from_chars(next, end, word, 16).ptr;
    if (next != end) return false;
  }
  return true;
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
    return Error(Reason::kOtherDaemon,
                 "the {} is from another daemon, or from before this one restarted "
                 "(it names instance {:016x}; this is {:016x})",
                 KindName(kind), words[0], instance);
  }
  return Id{kind, instance, words[1], absl::MakeUint128(words[2], words[3])};
}

std::string Id::ToString() const {
  return fmt::format("{}-{:016x}{:016x}{:016x}{:016x}", static_cast<char>(kind), instance, lease,
                     absl::Uint128High64(secret), absl::Uint128Low64(secret));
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
