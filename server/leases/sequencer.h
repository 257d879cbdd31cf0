// Makes a lease's calls safe to repeat. service.proto gives the rules as clients see them.

#pragma once

#include <any>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/sync/wait.h"

namespace gpumemd::server {

// A call's number, and the earlier ones that its client still waits for.
struct Sequence {
  static absl::StatusOr<Sequence> Parse(std::string_view text);

  bool Awaits(std::uint64_t earlier) const;

  std::uint64_t number = 0;
  std::vector<std::uint64_t> awaited;  // Sorted.
};

// Thread-safe. Remembers only calls that the client may still repeat.
class Sequencer {
  struct Entry;

 public:
  using Outcome = absl::StatusOr<std::any>;

  // One call's right to run. Unless it keeps an outcome, a duplicate will run again.
  class Execution {
   public:
    Execution(Sequencer& sequencer, std::shared_ptr<Entry> entry)
        : sequencer_(sequencer), entry_(std::move(entry)) {}
    Execution(const Execution&) = delete;
    Execution& operator=(const Execution&) = delete;
    ~Execution();

    // If set, the call has run already and must not again.
    const std::optional<Outcome>& outcome() const;
    void Keep(Outcome outcome);
    // Stopped when the client gives the call up.
    std::stop_token abandoned() const;

   private:
    Sequencer& sequencer_;
    std::shared_ptr<Entry> entry_;
  };

  // Stops the calls that `sequence` abandons, and waits for them and for a running original.
  // `method` must be a constant.
  absl::StatusOr<std::unique_ptr<Execution>> Begin(const Sequence& sequence,
                                                   std::string_view method, Interrupt interrupt);

 private:
  struct Entry {
    std::string_view method;  // Empty until the call has arrived.
    bool running = false;
    std::stop_source abandon;
    std::optional<Outcome> outcome;  // Belongs to the running execution.
  };

  // Notes what `sequence` says about other calls. Returns those that it abandons.
  std::vector<std::shared_ptr<Entry>> Advance(const Sequence& sequence);

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable execution_ended_;
  std::uint64_t highest_ = 0;
  // A number up to highest_ that is not here has been given up.
  std::map<std::uint64_t, std::shared_ptr<Entry>> open_;
  // Given up, and perhaps still running.
  std::vector<std::shared_ptr<Entry>> stopping_;
};

}  // namespace gpumemd::server
