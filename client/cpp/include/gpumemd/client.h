// The gpumemd client library. Start with Client::Connect.
//
// No call throws. A failure's message gives the values involved, and ReasonOf its cause.

#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gpumemd/batch.h"
#include "gpumemd/buffer.h"
#include "gpumemd/bundle.h"
#include "gpumemd/error.h"
#include "gpumemd/info.h"
#include "gpumemd/stream.h"

namespace gpumemd {

namespace internal {
class Connection;
}

struct ClientOptions {
  // The deadline of each call. A transfer has none, but fails if it stands still for this long.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  // How long calls are retried when a TCP connection breaks. No retried call takes effect twice.
  std::chrono::milliseconds reconnect_timeout = std::chrono::seconds(10);
  // How long the daemon keeps a silent TCP client's memory; zero leaves it to the daemon. Over a
  // Unix socket, it keeps it exactly as long as the client's process lives.
  std::chrono::milliseconds ttl = {};
  // The most connections that a large transfer is spread over.
  int connections = 12;
  // Whether large transfers may pass through memory shared with a daemon on this host.
  bool shared_memory = true;
  // Names the client in the daemon's log. Empty means the program's name and process id.
  std::string label = {};
};

enum class TransferPath : std::uint8_t { kGrpc, kSharedMemory };

// A connection to a daemon, and a lease there that owns what the client allocates. Thread-safe.
// Copies share both. The lease ends at Close, or when the last copy and all that was made through
// it have gone. In a forked child every call fails, and destructors leave the parent's memory be.
class Client {
 public:
  // `address` is "unix:PATH" or "HOST:PORT". Empty means $GPUMEMD_ADDRESS, or else the default
  // socket.
  static absl::StatusOr<Client> Connect(std::string_view address = {},
                                        const ClientOptions& options = {});
  // Whether the daemon is fit to serve, by gRPC's health protocol. Needs no lease.
  static absl::StatusOr<bool> CheckHealth(std::string_view address = {},
                                          const ClientOptions& options = {});

  // A move copies, so that no Client is ever empty.
  Client(const Client&) = default;
  Client& operator=(const Client&) = default;

  std::string address() const;
  const DaemonInfo& info() const;
  // The way that a large upload or download would take now.
  TransferPath transfer_path() const;
  // The default device comes first.
  absl::StatusOr<std::vector<DeviceInfo>> ListDevices() const;
  // Of the whole daemon, not only of this client.
  absl::StatusOr<Usage> GetUsage() const;

  // Zeroed memory.
  absl::StatusOr<Buffer> Allocate(std::uint64_t size, const AllocateOptions& options = {}) const;
  // Allocates and fills.
  absl::StatusOr<Buffer> Upload(std::span<const std::byte> data,
                                const AllocateOptions& options = {},
                                const Progress& progress = {}) const;
  // A buffer of this client's own, from the handle of any client's.
  absl::StatusOr<Buffer> Retain(std::string_view handle, const ViewOptions& options = {}) const;
  BatchResult Run(const Batch& batch) const;
  // As Buffer::Map, but maps each block once, however many of the buffers lie in it. The mappings
  // end together: while one lives, all of them do.
  absl::StatusOr<std::vector<Mapping>> Map(std::span<const Buffer> buffers,
                                           const MapOptions& options = {}) const;

  absl::StatusOr<Stream> CreateStream(std::string_view device = {}) const;
  // As Stream's methods of these names, for the default streams.
  absl::StatusOr<Event> RecordEvent() const;
  absl::Status WaitEvent(const Event& event) const;
  // Another client's event. It stays that client's to drop.
  Event BorrowEvent(std::string_view id) const;
  // Waits for this process's kernels on the GPUs that this client has mapped, then for all that it
  // has queued, on any stream. Reports the first failure.
  absl::Status Synchronize() const;

  // Synchronizes, makes the tensors' memory read-only for everyone, and names it, all or nothing.
  // The bundle lives until its name is unpublished or published again, and its holders let go.
  absl::StatusOr<BundleInfo> Publish(std::string_view name, const Tensors& tensors,
                                     const PublishOptions& options = {}) const;
  absl::StatusOr<Bundle> Open(std::string_view name) const;
  // Sorted by name.
  absl::StatusOr<std::vector<BundleInfo>> List(std::string_view prefix = {}) const;
  absl::Status Unpublish(std::string_view name,
                         std::optional<std::uint64_t> expected_version = {}) const;

  // Ends the lease now, for all copies. Repeating it is harmless.
  absl::Status Close() const;

 private:
  friend struct internal::Access;
  explicit Client(std::shared_ptr<internal::Connection> connection)
      : connection_(std::move(connection)) {}

  std::shared_ptr<internal::Connection> connection_;
};

}  // namespace gpumemd
