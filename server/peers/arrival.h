#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/base/range.h"
#include "server/peers/peers.h"

namespace gpumemd::server {

// The filling of a new version from other daemons, which can themselves read it meanwhile. Each
// chunk is checked against its hash where it lands. What the name's current version has already
// does not travel. Not thread-safe.
class Arrival {
 public:
  struct Params {
    BundleTable::Key name;
    std::string key;  // As in ShareTable.
    // At most its first `bytes` are to be filled, which are whole chunks.
    const Bundle& draft;
    std::uint64_t bytes;
    ByteCounter& done;  // Grows by the bytes that other daemons have filled.
  };

  // `peers` and `done` must outlive the result.
  static absl::StatusOr<std::unique_ptr<Arrival>> Begin(Peers& peers, const Params& params,
                                                        Interrupt interrupt);
  Arrival(const Arrival&) = delete;
  Arrival& operator=(const Arrival&) = delete;
  // Unless it is complete, returns when no other daemon's call has the draft's memory.
  ~Arrival();

  const BundleChunks& bundle() const { return share_->bundle(); }
  bool filled() const { return share_->MissingChunks().empty(); }

  // Takes what the fleet has. Returns when all is filled, or when the source must fill the rest. A
  // peer's failure is not an error.
  absl::Status TakeFromFleet(Interrupt interrupt);
  // One attempt at all that is missing, from a daemon that holds it.
  absl::Status TakeFrom(const PeerAddress& peer, Interrupt interrupt);

  // The ranges that the caller has yet to fill. The chunks must be those of one storage.
  std::vector<ByteRange> MissingRanges() const;
  // A function to tell of each range that has reached its device. It is thread-safe, and may
  // outlive this.
  std::function<void(ByteRange)> FillObserver() const;

  // Says that the draft is in the catalogue.
  void Complete() { share_->Complete(); }

 private:
  Arrival(Peers& peers, const Params& params, std::shared_ptr<Share> share);

  absl::Status ChooseBase(Interrupt interrupt);
  // Fails with kBadFile if the message, or the base, is wrong.
  absl::Status Take(const ChunkMessage& message);
  absl::Status Patch(const ChunkMessage& message, const PlainChunk& chunk) const;

  Peers& peers_;
  const BundleTable::Key name_;
  ByteCounter& done_;
  ByteCounter& received_;
  std::shared_ptr<Share> share_;
  const ContentQuery own_;
  BundleChunks::Pointer base_;  // Null if there is none to build on.
  std::string base_digest_;
};

}  // namespace gpumemd::server
