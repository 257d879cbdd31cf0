#pragma once

#include <sys/socket.h>

namespace gpumemd::server {

// Whether an address is of this host, its link or a private network, rather than of the internet.
bool IsPrivate(const sockaddr& address);

}  // namespace gpumemd::server
