#include "server/sources/private_address.h"

#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace gpumemd::server {
namespace {

struct Ipv4Network {
  std::uint32_t address;
  int prefix_bits;
};

constexpr auto kPrivateNetworks = std::to_array<Ipv4Network>({
    {0x00000000, 8},   // This host.
    {0x0A000000, 8},   // 10/8
    {0x64400000, 10},  // 100.64/10, of carriers and clouds.
    {0x7F000000, 8},   // Loopback.
    {0xA9FE0000, 16},  // 169.254/16, where clouds serve their machines' credentials.
    {0xAC100000, 12},  // 172.16/12
    {0xC0000000, 24},  // 192.0.0/24, of protocols.
    {0xC0A80000, 16},  // 192.168/16
    {0xC6120000, 15},  // 198.18/15, for benchmarks.
    {0xE0000000, 3},   // Multicast and reserved.
});

bool IsPrivateIpv4(const void* bytes) {
  std::uint32_t address = 0;
  std::memcpy(&address, bytes, sizeof address);
  return std::ranges::any_of(kPrivateNetworks, [host = ntohl(address)](const Ipv4Network& network) {
    return (host ^ network.address) >> (32 - network.prefix_bits) == 0;
  });
}

}  // namespace

bool IsPrivate(const sockaddr& address) {
  if (address.sa_family == AF_INET) {
    return IsPrivateIpv4(&reinterpret_cast<const sockaddr_in&>(address).sin_addr);
  }
  if (address.sa_family != AF_INET6) return true;
  const in6_addr& ip = reinterpret_cast<const sockaddr_in6&>(address).sin6_addr;
  constexpr std::array<std::uint8_t, 12> kNat64 = {0x00, 0x64, 0xFF, 0x9B};
  if (IN6_IS_ADDR_V4MAPPED(&ip) || std::equal(kNat64.begin(), kNat64.end(), ip.s6_addr)) {
    return IsPrivateIpv4(&ip.s6_addr[kNat64.size()]);
  }
  return (ip.s6_addr[0] & 0xE0) != 0x20;  // All that is routed globally lies in 2000::/3.
}

}  // namespace gpumemd::server
