// What the targets that need an engine share.

#pragma once

#include <thread>

#include "server/engine/caller.h"
#include "tests/fuzz/fuzz.h"

namespace gpumemd::server {

inline constexpr std::uint64_t kHandleLimit = 8;
inline constexpr std::uint64_t kBundleLimit = 2;

// One for all inputs, each of which leaves it empty. It has two CPU devices.
inline Engine& SharedEngine() {
  static const std::unique_ptr<Engine> engine = [] {
    EngineOptions options;
    options.limits.handles = kHandleLimit;
    options.limits.bundles = kBundleLimit;
    const BackendOptions backend = {
        .choice = BackendChoice::kCpu, .cpu_devices = 2, .cpu_bytes = 1 << 30};
    return Engine::Create(OpenBackend(backend).value(), options).value();
  }();
  return *engine;
}

// A lease for as long as this lives.
struct Session {
  explicit Session(const std::string& tenant)
      : lease(SharedEngine().leases().Open({.tenant = tenant}).value()),
        caller(SharedEngine(), *lease, Uninterrupted) {}
  ~Session() { SharedEngine().leases().End(lease, "the input did"); }

  std::shared_ptr<Lease> lease;
  Caller caller;
};

// Frees take a moment. A leak shows as libFuzzer's timeout.
inline void AwaitEmptyEngine() {
  while (SharedEngine().GetUsage().reserved_bytes != 0) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace gpumemd::server
