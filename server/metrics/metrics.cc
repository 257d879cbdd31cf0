#include "server/metrics/metrics.h"

#include <prometheus/metric_family.h>

#include <algorithm>

#include "common/status.h"

namespace gpumemd::server {
namespace {

using prometheus::MetricFamily;
using Labels = std::vector<prometheus::ClientMetric::Label>;

struct Metric {
  std::string name;
  const char* help;
};

// The samples of one scrape.
class Samples {
 public:
  // A metric whose name ends in "_total" is a counter, and any other a gauge.
  void Add(const Metric& metric, const Labels& labels, auto value) {
    const std::string name = "gpumemd_" + metric.name;
    auto family = std::ranges::find(families_, name, &MetricFamily::name);
    if (family == families_.end()) {
      using Type = prometheus::MetricType;
      family = families_.insert(
          family, {name, metric.help, name.ends_with("_total") ? Type::Counter : Type::Gauge});
    }
    const auto number = static_cast<double>(value);
    family->metric.push_back({.label = labels, .counter = {number}, .gauge = {number}});
  }

  void Add(const std::vector<MetricFamily>& families) {
    families_.insert(families_.end(), families.begin(), families.end());
  }

  std::vector<MetricFamily> Take() && { return std::move(families_); }

 private:
  std::vector<MetricFamily> families_;
};

void AddDevice(Samples& samples, const std::string& device, const DeviceUsage& usage) {
  const auto add = [&](const char* name, const char* help, std::uint64_t value) {
    samples.Add({name, help}, {{"device", device}}, value);
  };
  add("device_used_bytes", "The sizes of live storage.", usage.used_bytes);
  add("device_reserved_bytes", "Whole blocks that hold storage.", usage.reserved_bytes);
  add("device_exported_bytes", "Reserved blocks handed out for mapping.", usage.exported_bytes);
  add("device_pinned_bytes", "Reserved blocks that are pinned.", usage.pinned_bytes);
  add("device_cached_bytes", "Free blocks kept for reuse.", usage.cached_bytes);
  add("device_limit_bytes", "The most that may be reserved, unpinned.", usage.limit_bytes);
  add("device_pinned_limit_bytes", "The most that may be pinned.", usage.pinned_limit_bytes);
}

void AddTierCounters(Samples& samples, const std::string& of, const Labels& labels,
                     const auto& counts) {
  samples.Add({of + "_hits_total", "Opens that found a bundle resident."}, labels, counts.hits);
  samples.Add({of + "_evictions_total", "Demotions from a device."}, labels, counts.evictions);
  samples.Add({of + "_wakes_total", "Returns to a device."}, labels, counts.wakes);
  samples.Add({of + "_wake_seconds_total", "The time that those took."}, labels,
              static_cast<double>(counts.wake_us) / 1e6);
}

void AddBundles(Samples& samples, Engine& engine) {
  std::size_t left = 1000;  // Each has several series.
  for (const std::string& tenant : engine.bundles().Tenants()) {
    for (const BundleTable::Entry& bundle : engine.bundles().List(tenant, {}, {}, left)) {
      --left;
      const BundleInfo info = bundle->CurrentInfo();
      Labels labels = {{"bundle", info.name}, {"tenant", tenant}};
      samples.Add({"bundle_last_used_timestamp_seconds", "When it was last in use."}, labels,
                  std::chrono::duration<double>(info.last_used.time_since_epoch()).count());
      AddTierCounters(samples, "bundle", labels, info);
      labels.push_back({"tier", std::string(TierName(info.tier))});
      samples.Add({"bundle_tier", "1 for the tier that it is in."}, labels, 1);
    }
  }
}

void AddTenant(Samples& samples, const std::string& tenant, const TenantUsage& total) {
  const Labels labels = {{"tenant", tenant}};
  samples.Add({"tenant_leases", "Open leases."}, labels, total.leases);
  samples.Add({"tenant_bundles", "Published bundles."}, labels, total.bundles);
  samples.Add({"tenant_bundle_bytes", "The resident bytes of published bundles."}, labels,
              total.bundle_bytes);
  samples.Add({"tenant_host_bytes", "Bundles' copies in host memory."}, labels, total.host_bytes);
  samples.Add({"tenant_disk_bytes", "What it has of the state folder."}, labels, total.disk_bytes);
  samples.Add({"tenant_disk_limit_bytes", "Its quota there, or the folder's limit if less."},
              labels, total.disk_limit_bytes);
  AddTierCounters(samples, "tenant", labels, total);
  for (const auto& [operation, bytes] : total.transferred_bytes) {
    samples.Add(
        {"tenant_transferred_bytes_total", "Bytes moved, by the operation that moved them."},
        {{"operation", operation}, {"tenant", tenant}}, bytes);
  }
  for (const auto& entry : total.devices) {
    const auto add = [&](const char* name, const char* help, std::uint64_t value) {
      samples.Add({name, help}, {{"device", entry.first}, {"tenant", tenant}}, value);
    };
    const DeviceUsage& usage = entry.second;
    add("tenant_used_bytes", "The sizes of live storage.", usage.used_bytes);
    add("tenant_reserved_bytes", "Whole blocks that hold storage.", usage.reserved_bytes);
    add("tenant_exported_bytes", "Reserved blocks handed out for mapping.", usage.exported_bytes);
    add("tenant_pinned_bytes", "Reserved blocks that are pinned.", usage.pinned_bytes);
    add("tenant_limit_bytes", "The quota, or the device's limit if less.", usage.limit_bytes);
    add("tenant_pinned_limit_bytes", "The quota or limit of pinned memory.",
        usage.pinned_limit_bytes);
  }
}

void AddEngine(Samples& samples, const Engine& engine) {
  const DaemonInfo info = engine.GetInfo({});
  samples.Add({"info", "Always 1."}, {{"backend", info.backend}, {"version", info.version}}, 1);
  samples.Add({"healthy", "Whether health is SERVING."}, {}, engine.status().ok());
  const Usage usage = engine.GetUsage();
  samples.Add({"leases", "Open leases."}, {}, usage.leases);
  samples.Add({"handles", "Handles of all leases."}, {}, usage.handles);
  samples.Add({"bundles", "Published bundles."}, {}, usage.bundles);
  samples.Add({"unkept_bundles", "Bundles that would be lost with the daemon."}, {},
              usage.unkept_bundles);
  samples.Add({"stranded_bundles", "Bundles in the keeper or on disk that cannot be opened."}, {},
              usage.stranded_bundles.size());
  if (usage.keeper != KeeperState::kNone) {
    samples.Add({"keeper_attached", "0 while the keeper is away."}, {},
                usage.keeper == KeeperState::kAttached);
  }
  for (const auto& [device, figures] : usage.devices) AddDevice(samples, device, figures);
  for (const auto& [tenant, figures] : usage.tenants) AddTenant(samples, tenant, figures);
  for (const DeviceInfo& device :
       engine.pools().ListDevices().value_or(std::vector<DeviceInfo>())) {
    const Labels labels = {{"device", device.id}};
    samples.Add({"device_total_bytes", "All that the device has."}, labels, device.total_bytes);
    samples.Add({"device_free_bytes", "What no process uses."}, labels, device.free_bytes);
  }
}

void AddSources(Samples& samples, Engine& engine) {
  samples.Add({"failing_models", "Declared or followed names whose last load failed."}, {},
              engine.background_loads().CountFailing());
  samples.Add(
      {"source_retries_total", "Attempts at a server or another daemon that were made again."}, {},
      engine.peers().retries());
}

void AddWatchedFiles(Samples& samples, const std::vector<WatchedFiles*>& watched) {
  for (const WatchedFiles* files : watched) {
    samples.Add({"reload_successful", "0 while the files are bad and earlier ones are in force."},
                {{"files", files->name()}}, files->current());
  }
}

void AddAuthenticator(Samples& samples, Authenticator& authenticator) {
  if (const auto certificates = authenticator.certificates().Get()) {
    samples.Add({"certificate_expiry_timestamp_seconds", "When the served certificate expires."},
                {}, std::chrono::system_clock::to_time_t(certificates->expiry));
  }
  samples.Add({"evicted_connections_total", "Connections cut before they had authenticated."}, {},
              authenticator.unauthenticated().evictions());
}

}  // namespace

Metrics::Metrics(Engine& engine, Authenticator& authenticator, std::vector<WatchedFiles*> watched)
    : engine_(engine),
      authenticator_(authenticator),
      watched_(std::move(watched)),
      durations_("gpumemd_call_duration_seconds", "How long calls took, failed ones too.", {}),
      errors_("gpumemd_call_errors_total", "Calls that failed.", {}) {}

void Metrics::Observe(std::string_view method, const absl::Status& status,
                      std::chrono::duration<double> duration) {
  DurationsOf(method).Observe(duration.count());
  if (status.ok()) return;
  const std::string reason(ReasonName(ReasonOf(status)));
  errors_.Add({{"method", std::string(method)}, {"reason", reason}}).Increment();
}

std::vector<MetricFamily> Metrics::Collect() const {
  Samples samples;
  AddEngine(samples, engine_);
  AddBundles(samples, engine_);
  AddSources(samples, engine_);
  AddWatchedFiles(samples, watched_);
  AddAuthenticator(samples, authenticator_);
  samples.Add(durations_.Collect());
  samples.Add(errors_.Collect());
  return std::move(samples).Take();
}

prometheus::Histogram& Metrics::DurationsOf(std::string_view method) {
  const std::lock_guard lock(mutex_);
  auto found = durations_by_method_.find(method);
  if (found == durations_by_method_.end()) {
    const std::vector<double> bounds = {1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03,
                                        0.1,  0.3,  1,    3,    10,   30,   100};
    auto& histogram = durations_.Add({{"method", std::string(method)}}, bounds);
    found = durations_by_method_.emplace(method, &histogram).first;
  }
  return *found->second;
}

}  // namespace gpumemd::server
