#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "server/peers/bundle_chunks.h"
#include "server/peers/peer_link.h"

namespace gpumemd::server {

// A chunk as it is to be sent.
struct OutgoingChunk {
  ChunkMessage message;               // Its data is one piece, or none.
  std::shared_ptr<const void> owner;  // Keeps the data alive.
};

// A version that other daemons may read: all of it, or the chunks that have arrived. It keeps the
// version's memory, so nobody holds it while waiting for the network. Thread-safe.
class Share {
 public:
  using Clock = std::chrono::steady_clock;

  // The first `missing` chunks are yet to arrive. With none, the ticket is kComplete.
  Share(BundleChunks::Pointer bundle, std::size_t missing, std::uint64_t ticket);

  const BundleChunks& bundle() const { return *bundle_; }
  std::uint64_t ticket() const { return ticket_; }

  // These are for the load that fills it.
  void NoteFilled(std::size_t index, std::uint64_t bytes);
  std::vector<std::uint64_t> MissingChunks() const;
  void Complete() { ticket_ = kComplete; }
  void Abandon() { abandoned_ = true; }

  bool abandoned() const { return abandoned_; }
  // When a daemon last asked for a chunk.
  Clock::time_point last_read() const { return last_read_; }
  // The shortest message that gives the asker its `position`th chunk: a hash alone, patches, or the
  // packed bytes. Nothing if the chunk does not arrive here within a moment.
  absl::StatusOr<std::optional<OutgoingChunk>> Read(const ChunksWanted& wanted,
                                                    std::size_t position);

 private:
  bool AwaitChunk(std::size_t index);

  const BundleChunks::Pointer bundle_;
  std::atomic<std::uint64_t> ticket_;
  std::atomic<bool> abandoned_ = false;
  std::atomic<Clock::time_point> last_read_ = Clock::now();

  mutable std::mutex mutex_;  // Guards what follows.
  std::condition_variable arrived_;
  std::vector<std::uint64_t> missing_bytes_;  // By chunk.
};

}  // namespace gpumemd::server
