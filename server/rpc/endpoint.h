#pragma once

#include <string>
#include <string_view>

#include "common/address.h"

namespace gpumemd::server {

// An address that this daemon may listen on: nobody else does, and it is safe to.
class Endpoint {
 public:
  // An address that is not loopback needs `insecure`. For a Unix socket, makes its directory and
  // locks its path for as long as the result lives.
  static absl::StatusOr<Endpoint> Claim(std::string_view text, bool insecure);

  const Address& address() const { return address_; }

 private:
  Endpoint(Address address, UniqueFd lock) : address_(std::move(address)), lock_(std::move(lock)) {}

  Address address_;
  UniqueFd lock_;
};

}  // namespace gpumemd::server
