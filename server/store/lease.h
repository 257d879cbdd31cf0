#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/device/error_latch.h"
#include "server/memory/storage.h"
#include "server/store/export.h"
#include "server/store/id.h"
#include "server/store/sequencer.h"

namespace gpumemd::server {

struct LeaseOptions {
  std::string tenant;
  std::string label;
  std::chrono::milliseconds ttl{0};
  bool end_on_disconnect = false;
};

// A stream that a client made.
struct UserStream {
  Device* device;
  std::shared_ptr<Timeline> timeline;
};

// The kind of id by which a lease's objects of type T go.
template <typename T>
constexpr Id::Kind kKindOf = std::is_same_v<T, View>     ? Id::Kind::kHandle
                             : std::is_same_v<T, Fence>  ? Id::Kind::kEvent
                             : std::is_same_v<T, Ticket> ? Id::Kind::kTicket
                                                         : Id::Kind::kStream;

// A client's lifetime, and all that it owns: handles (View), streams (UserStream), events
// (Fence) and tickets. Thread-safe.
class Lease {
 public:
  using Clock = std::chrono::steady_clock;

  Lease(Id token, LeaseOptions options, Device& default_device, Executor& executor);

  const Id& token() const { return token_; }
  const LeaseOptions& options() const { return options_; }
  Sequencer& sequencer() { return sequencer_; }
  const std::shared_ptr<Timeline>& default_timeline() const { return default_timeline_; }

  // Starts the TTL again.
  void Renew() { renewed_ = Clock::now(); }
  // The TTL is suspended from each Hold to its Unhold.
  void Hold() { ++holds_; }
  void Unhold();
  bool Expired(Clock::time_point now) const;
  // The same, for KeepLease calls. Detach tells whether the lease should now end.
  void Attach();
  bool Detach();

  // Gives up all that the lease owns. `reason` is the error of every later call.
  void End(const absl::Status& reason);
  absl::Status status() const { return end_.status(); }
  std::stop_token ended() const { return end_.tripped(); }

  // Returns the object's new id.
  template <typename T>
  absl::StatusOr<std::string> Add(T object);
  template <typename T>
  absl::StatusOr<T> Find(Secret secret) const;
  // Returns the object, if there was one.
  template <typename T>
  std::optional<T> Remove(Secret secret);
  std::size_t handle_count() const;

  absl::StatusOr<std::shared_ptr<Arena>> ArenaFor(const std::shared_ptr<BlockPool>& pool);
  // Waits for all of the lease's streams, destroyed ones too, and reports their first failure.
  absl::Status Synchronize(Interrupt interrupt);

 private:
  template <typename T>
  using Table = absl::flat_hash_map<Secret, T>;

  struct Possessions {
    std::tuple<Table<View>, Table<UserStream>, Table<Fence>, Table<Ticket>> tables;
    std::vector<std::shared_ptr<Timeline>> destroyed_streams;  // Until they have settled.
    absl::flat_hash_map<BlockPool*, std::shared_ptr<Arena>> arenas;
  };

  const Id token_;
  const LeaseOptions options_;
  const std::shared_ptr<Timeline> default_timeline_;
  Sequencer sequencer_;
  ErrorLatch end_;
  std::atomic<Clock::time_point> renewed_ = Clock::now();
  std::atomic<int> holds_ = 0;
  std::atomic<int> attachments_ = 0;

  mutable std::mutex mutex_;  // Guards what follows.
  SecretSource secrets_;
  Possessions owned_;
};

}  // namespace gpumemd::server
