#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <vector>

#include "common/status.h"
#include "server/peers/delta_cache.h"
#include "server/peers/peer_link.h"
#include "server/peers/share_table.h"
#include "server/sources/backoff.h"

namespace gpumemd::server {

struct PeerOptions {
  // Each stands for all the addresses of its host.
  std::vector<Address> fleet = {};
  // How long another daemon or a source may be silent.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  // The most heap for deltas.
  std::uint64_t delta_bytes = 0;
};

// What a daemon has for dealing with others. Thread-safe.
class Peers {
 public:
  // The references must outlive this.
  Peers(const TierContext& context, Executor& executor, PeerOptions options)
      : context_(context),
        options_(std::move(options)),
        shares_(context),
        deltas_(context, executor, options_.delta_bytes) {}

  const TierContext& context() const { return context_; }
  const PeerOptions& options() const { return options_; }
  std::chrono::steady_clock::duration uptime() const {
    return std::chrono::steady_clock::now() - started_;
  }
  RetryPolicy retry_policy() { return {options_.timeout, retries_}; }
  // How many requests to sources and to other daemons were retried.
  std::uint64_t retries() const { return retries_; }

  ShareTable& shares() { return shares_; }
  DeltaCache& deltas() { return deltas_; }

  // Comes before any load. `dialer` must outlive them all.
  void SetDialer(PeerDialer* dialer) { dialer_ = dialer; }
  // The timeout defaults to that of the options.
  absl::StatusOr<std::unique_ptr<PeerLink>> Dial(
      const PeerAddress& peer, const std::string& tenant,
      std::optional<std::chrono::milliseconds> timeout = {}) const {
    if (dialer_ == nullptr) return Error(Reason::kUnsupported, "this daemon cannot reach others");
    return dialer_->Dial(peer, tenant, timeout.value_or(options_.timeout));
  }

 private:
  const TierContext& context_;
  const PeerOptions options_;
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  std::atomic<std::uint64_t> retries_ = 0;
  ShareTable shares_;
  DeltaCache deltas_;
  PeerDialer* dialer_ = nullptr;
};

}  // namespace gpumemd::server
