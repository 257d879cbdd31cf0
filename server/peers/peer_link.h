// The calls of peer.proto, as the daemon that makes them sees them.

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/address.h"
#include "common/base/bytes.h"
#include "server/catalogue/content.h"
#include "server/device/packing.h"
#include "server/sync/wait.h"

namespace gpumemd::server {

// peer.proto documents these five.

// The ticket of a daemon that has all of the content.
inline constexpr std::uint64_t kComplete = 0;

struct ContentQuery {
  std::string key;
  std::uint64_t ticket = UINT64_MAX;
};

struct ContentStatus {
  std::uint64_t instance = 0;
  std::optional<std::uint64_t> ticket;
};

struct Description {
  std::string digest;
  std::string record;
  std::vector<std::string> devices;
};

struct ChunksWanted {
  ContentQuery content;
  std::vector<std::uint64_t> indices;
  std::string base_digest;
  std::vector<ChunkHash> base_hashes;  // As `indices`, or empty.
};

struct ChunkMessage {
  std::uint64_t index = 0;
  ChunkHash hash{};
  std::optional<packing::Codec> codec;
  std::vector<std::uint64_t> patch_sizes;
  std::vector<Bytes> data;  // In pieces.
};

struct PeerAddress {
  Address address;
  std::string server_name;  // That its certificate must have.
};

// A connection to another daemon, as one tenant. A failure that may pass is Reason::kUnreachable,
// as is a silence of more than the timeout. Not thread-safe.
class PeerLink {
 public:
  virtual ~PeerLink() = default;

  virtual absl::StatusOr<ContentStatus> FindContent(const ContentQuery& query,
                                                    Interrupt interrupt) = 0;
  // The name's version, or `after` if no other has come for a while.
  virtual absl::StatusOr<std::uint64_t> AwaitVersion(const std::string& name, std::uint64_t after,
                                                     Interrupt interrupt) = 0;
  // After either of these two, the other daemon keeps that version for as long as this lives.
  virtual absl::StatusOr<Description> HoldName(const std::string& name, Interrupt interrupt) = 0;
  virtual absl::Status HoldContent(const ContentQuery& query, Interrupt interrupt) = 0;
  virtual absl::Status ReadChunks(const ChunksWanted& wanted,
                                  absl::FunctionRef<absl::Status(const ChunkMessage&)> take,
                                  Interrupt interrupt) = 0;
};

// Thread-safe.
class PeerDialer {
 public:
  virtual ~PeerDialer() = default;

  virtual absl::StatusOr<std::unique_ptr<PeerLink>> Dial(const PeerAddress& peer,
                                                         const std::string& tenant,
                                                         std::chrono::milliseconds timeout) = 0;
};

}  // namespace gpumemd::server
