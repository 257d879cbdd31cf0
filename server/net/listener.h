#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/address.h"

namespace gpumemd::server {

struct ListenOptions {
  // If set, an address that is not loopback is refused, and this says why.
  std::string loopback_only;
  mode_t socket_mode = 0660;
  // Otherwise sockets get the group that any new file in their directory does.
  std::optional<gid_t> socket_group;
};

// The listening sockets of one address. The daemon binds them itself, where gRPC would take a
// socket's path from a live server and would not say why it cannot have a port.
class Listener {
 public:
  static absl::StatusOr<std::unique_ptr<Listener>> Open(std::string_view address,
                                                        const ListenOptions& options);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  // With the port that was bound.
  const Address& address() const { return address_; }
  // Non-blocking; one for each IP address of a host.
  const std::vector<UniqueFd>& sockets() const { return sockets_; }
  // Only a Unix address has one.
  const UniqueFd& descriptor_socket() const { return descriptor_socket_; }

 private:
  explicit Listener(Address address) : address_(std::move(address)) {}

  absl::Status OpenUnix(const ListenOptions& options);
  absl::Status OpenTcp(const ListenOptions& options);

  Address address_;
  UniqueFd lock_;
  std::vector<UniqueFd> sockets_;
  UniqueFd descriptor_socket_;
};

}  // namespace gpumemd::server
