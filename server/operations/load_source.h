// What a load reads: files, here or on a server, or another daemon's bundle.

#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/operations/load.h"
#include "server/sources/url.h"

namespace gpumemd::server {

// One load, as its source sees it.
struct LoadJob {
  // Runs `work`, during which the load makes no progress and reports that it is waiting.
  template <typename Work>
  std::invoke_result_t<Work> WhileWaiting(Work work) {
    const bool before = std::exchange(progress.waiting, true);
    auto result = work();
    progress.waiting = before;
    return result;
  }

  Caller caller;  // Its interrupt also reports the progress.
  const LoadParams& params;
  const BundleTable::Key key;
  LoadProgress progress{.waiting = true};
  // Peers pass on bytes that they could not verify yet. After two attempts with peers, only the
  // source itself is read.
  int fleet_attempts_left = 2;
  // Becomes progress.done_bytes.
  const std::shared_ptr<ByteCounter> done = std::make_shared<ByteCounter>(0);
};

// An open source, which has set the job's total bytes. Not thread-safe.
class LoadSource {
 public:
  virtual ~LoadSource() = default;

  virtual const Metadata& metadata() const = 0;
  // Identifies the source's bytes, as far as it can without reading them.
  virtual std::string fingerprint() const = 0;
  // Whether equal fingerprints prove that the bytes are equal.
  virtual bool reliable() const = 0;
  // Whether an earlier load of this source is on the devices that this one would use.
  virtual bool IsPlacedAlike(const Bundle& bundle) const = 0;
  // Compares the source's bytes with a resident bundle's. For when the fingerprints are equal but
  // not reliable.
  virtual absl::StatusOr<bool> HasTheBytes(const Bundle& bundle) = 0;

  // A new bundle, which is resident and sealed.
  virtual absl::StatusOr<Bundle> Read() = 0;
  // Says that the bundle from Read is now in the catalogue.
  virtual void NoteCommitted() = 0;
};

// `job` must outlive these. Without a URL, the files are on this host.
absl::StatusOr<std::unique_ptr<LoadSource>> OpenCheckpoint(LoadJob& job,
                                                           const std::optional<SourceUrl>& url);
absl::StatusOr<std::unique_ptr<LoadSource>> OpenPeerBundle(LoadJob& job, const SourceUrl& url);

// The daemon that a gpumemd:// URL names.
absl::StatusOr<PeerAddress> PeerAddressOf(const SourceUrl& url);

}  // namespace gpumemd::server
