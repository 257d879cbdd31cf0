#include "server/metrics/metrics_listener.h"

#include <netdb.h>
#include <prometheus/exposer.h>
#include <sys/socket.h>

#include <array>

#include "absl/strings/str_join.h"
#include "common/status.h"

namespace gpumemd::server {
namespace {

// The numeric addresses of a listener's sockets, as the HTTP server reads them.
std::string BoundAddresses(const Listener& listener) {
  std::vector<std::string> addresses;
  for (const UniqueFd& socket : listener.sockets()) {
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof storage;
    std::array<char, NI_MAXHOST> text{};
    ::getsockname(socket.get(), address, &size);
    ::getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
    std::string host = text.data();
    if (storage.ss_family == AF_INET6) host = fmt::format("[{}]", host);
    // "+PORT" is its way to say all addresses of both families.
    addresses.push_back((host == "[::]" ? "+" : host + ":") +
                        std::to_string(listener.address().port()));
  }
  return absl::StrJoin(addresses, ",");
}

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsListener>> MetricsListener::Open(
    std::string_view address, const ListenOptions& options,
    const std::shared_ptr<prometheus::Collectable>& metrics) {
  // The HTTP server binds for itself, and would not say why it cannot. So a trial comes first.
  ASSIGN_OR_RETURN(auto trial, Listener::Open(address, options));
  const Address bound = trial->address();
  std::vector<std::string> settings = {
      "listening_ports", BoundAddresses(*trial), "num_threads", "4", "request_timeout_ms", "2000"};
  trial.reset();
  try {
    auto exposer = std::make_unique<prometheus::Exposer>(std::move(settings));
    exposer->RegisterCollectable(metrics);
    return std::unique_ptr<MetricsListener>(new MetricsListener(bound, std::move(exposer)));
  } catch (const std::exception& error) {
    return Error(Reason::kSystemError, "cannot listen on {}: {}", bound.ToString(), error.what());
  }
}

MetricsListener::MetricsListener(Address address, std::unique_ptr<prometheus::Exposer> exposer)
    : address_(std::move(address)), exposer_(std::move(exposer)) {}

MetricsListener::~MetricsListener() = default;

}  // namespace gpumemd::server
