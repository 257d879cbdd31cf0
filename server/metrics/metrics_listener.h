#pragma once

#include <memory>
#include <string_view>

#include "server/net/listener.h"

namespace prometheus {
class Collectable;
class Exposer;
}  // namespace prometheus

namespace gpumemd::server {

// Serves /metrics over HTTP, on threads of its own.
class MetricsListener {
 public:
  static absl::StatusOr<std::unique_ptr<MetricsListener>> Open(
      std::string_view address, const ListenOptions& options,
      const std::shared_ptr<prometheus::Collectable>& metrics);
  ~MetricsListener();

  // With the port that was bound.
  const Address& address() const { return address_; }

 private:
  MetricsListener(Address address, std::unique_ptr<prometheus::Exposer> exposer);

  const Address address_;
  const std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace gpumemd::server
