// The strings by which clients refer to leases and to what leases own.

#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/numeric/int128.h"
#include "absl/status/statusor.h"

namespace gpumemd::server {

using Secret = absl::uint128;

// An id names the daemon and the lease that it is from, so that an error can say why it is not
// valid elsewhere.
struct Id {
  enum class Kind : char {
    kLease = 'l',
    kHandle = 'h',
    kStream = 's',
    kEvent = 'e',
    kTicket = 't',
    kPlan = 'p',
    kClaim = 'c'
  };

  // Fails unless `text` is an id of `kind` from the daemon `instance`. Ids are secrets, so no
  // error repeats one.
  static absl::StatusOr<Id> Parse(std::string_view text, Kind kind, std::uint64_t instance);
  std::string ToString() const;

  Kind kind;
  std::uint64_t instance;
  std::uint64_t lease;
  Secret secret;
};

// "handle", "stream" and so on.
std::string_view KindName(Id::Kind kind);

// Unguessable numbers from the kernel, fetched many at a time. Not thread-safe.
class SecretSource {
 public:
  Secret Next();
  std::uint64_t Next64() { return absl::Uint128Low64(Next()); }

 private:
  std::array<Secret, 16> buffer_{};  // 256 bytes, which getrandom never cuts short.
  std::size_t left_ = 0;
};

}  // namespace gpumemd::server
