#pragma once

#include <prometheus/collectable.h>
#include <prometheus/counter.h>
#include <prometheus/family.h>
#include <prometheus/histogram.h>

#include <chrono>
#include <map>
#include <mutex>
#include <string_view>

#include "server/auth/authenticator.h"
#include "server/engine/engine.h"

namespace gpumemd::server {

// What Prometheus is told. Calls are counted as they end; all else is read at a scrape.
// Thread-safe.
class Metrics final : public prometheus::Collectable {
 public:
  // Both must outlive this.
  Metrics(Engine& engine, Authenticator& authenticator, std::vector<WatchedFiles*> watched);

  void Observe(std::string_view method, const absl::Status& status,
               std::chrono::duration<double> duration);

  std::vector<prometheus::MetricFamily> Collect() const override;

 private:
  prometheus::Histogram& DurationsOf(std::string_view method);

  Engine& engine_;
  Authenticator& authenticator_;
  const std::vector<WatchedFiles*> watched_;
  prometheus::Family<prometheus::Histogram> durations_;
  prometheus::Family<prometheus::Counter> errors_;
  std::mutex mutex_;
  // Asking the family would allocate on every call.
  std::map<std::string, prometheus::Histogram*, std::less<>> durations_by_method_;
};

}  // namespace gpumemd::server
