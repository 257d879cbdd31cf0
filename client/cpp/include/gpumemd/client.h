// The gpumemd client library. Start with Client::Connect.
//
// No call throws. A failure's message gives the values involved, and ReasonOf its cause.

#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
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
#include "gpumemd/copy_plan.h"
#include "gpumemd/error.h"
#include "gpumemd/info.h"
#include "gpumemd/stream.h"
#include "gpumemd/tensor.h"

namespace gpumemd {

namespace internal {
class Connection;
}

struct ClientOptions {
  // The deadline of each call. A transfer or load has none, but fails if it stands still for this
  // long. Waits have their own, and a move has none. What a call that timed out has
  // made is given back.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  // How long calls are retried when a TCP connection breaks. No retried call takes effect twice.
  // Also how long a daemon that restarts is waited for, except by waits for a name.
  std::chrono::milliseconds reconnect_timeout = std::chrono::seconds(10);
  // How long the daemon keeps a silent TCP client's memory; zero leaves it to the daemon. Over a
  // Unix socket, it keeps it exactly as long as the client's process lives.
  std::chrono::milliseconds ttl = {};
  // The most connections that a large transfer is spread over.
  int connections = 12;
  // Whether calls and transfers may pass through memory shared with a daemon on this host.
  bool shared_memory = true;
  // Names the client in logs and ListLeases. Empty means the program's name and process id.
  std::string label = {};

  // Each of the following, unless set, comes from the environment variable of its name in capitals
  // after GPUMEMD_, such as GPUMEMD_TOKEN_FILE.

  // A tenant's bearer token, or a file that holds it and is read again when it changes.
  std::string token = {};
  std::string token_file = {};
  // Use TLS over TCP. `ca` and `cert` imply it. A Unix socket never uses it.
  std::optional<bool> tls = {};
  // A PEM file of the authorities to trust, in place of the system's.
  std::string ca = {};
  // PEM files with this client's certificate and private key.
  std::string cert = {};
  std::string key = {};
  // The name that the daemon's certificate must have, if not the address's host.
  std::string server_name = {};
  // Allow a token over TCP without TLS, even to another host.
  std::optional<bool> plaintext_token = {};
};

// The way that a client's large uploads and downloads take.
struct TransferPath {
  enum class Kind : std::uint8_t { kGrpc, kSharedMemory };

  Kind kind = Kind::kGrpc;
  // Why, for people.
  std::string cause;
};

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
  // As of the last Connect or Reconnect.
  const DaemonInfo& info() const;
  // The way that a large upload or download would take now, found by trying.
  TransferPath transfer_path() const;
  // The default device comes first.
  absl::StatusOr<std::vector<DeviceInfo>> ListDevices() const;
  // These two cover the whole tenant, or for an admin the whole daemon. Leases come oldest first.
  absl::StatusOr<Usage> GetUsage() const;
  absl::StatusOr<std::vector<LeaseInfo>> ListLeases() const;
  // Ends any client's lease. Only for admins. Its mappings stay until that client drops them.
  absl::Status EndLease(std::uint64_t id) const;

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

  absl::StatusOr<CopyPlan> CreateCopyPlan(const CopySpec& spec) const;

  absl::StatusOr<Stream> CreateStream(std::string_view device = {}) const;
  // As Stream's methods of these names, for the default streams.
  absl::StatusOr<Event> RecordEvent() const;
  absl::Status WaitEvent(const Event& event) const;
  // Another client's event. It stays that client's to release.
  Event BorrowEvent(std::string_view id) const;
  // Waits for this process's kernels on the GPUs whose memory it has mapped, then for all that the
  // client has queued, on any stream. Reports the first failure.
  absl::Status Synchronize() const;

  // Synchronizes, makes the tensors' memory read-only for everyone, and names it, all or nothing.
  // The bundle lives until its name is unpublished or published again, and its holders let go.
  // Fails with Reason::kBusy while an upload or a copy that takes several calls writes that memory.
  absl::StatusOr<BundleInfo> Publish(std::string_view name, const Tensors& tensors,
                                     const PublishOptions& options = {}) const;
  // Publishes a safetensors file, a sharded checkpoint's index, a folder with either, or a .npy
  // file. Unless it is uploaded, `path` is relative to one of info().model_roots, or absolute and
  // inside one, or an hf://, s3://, https:// or gpumemd:// URL beneath one. After a failure the
  // name is as it was.
  absl::StatusOr<LoadResult> Load(std::string_view name, std::string_view path,
                                  const LoadOptions& options = {}) const;
  // A demoted bundle is woken first, without a deadline. It stays resident while it is held.
  absl::StatusOr<Bundle> Open(std::string_view name) const;
  // Waits until the name exists, or until it is this client's turn to build it.
  absl::StatusOr<gpumemd::Claim> Claim(std::string_view name,
                                       const WaitOptions& options = {}) const;
  // Opens the name. If it does not exist, one of all who ask calls `build` and publishes the result
  // while the others wait; should that one fail or die, the next takes over. The expected version
  // is always kAbsent. Read-only credentials suffice if the name exists.
  absl::StatusOr<Bundle> OpenOrBuild(std::string_view name,
                                     const std::function<absl::StatusOr<Tensors>()>& build,
                                     const PublishOptions& publish = {},
                                     const WaitOptions& wait = {}) const;
  // Waits until the name has another version than `after_version`. That is a later one, unless a
  // restart lost the given one, so compare versions only for equality.
  absl::StatusOr<BundleInfo> WaitForVersion(std::string_view name,
                                            std::uint64_t after_version = kAbsent,
                                            const WaitOptions& options = {}) const;
  // Moves a bundle's memory to `device`, or if that is empty back to where it was published, and
  // frees it where it was. The version stays, and buffers follow. Fails with Reason::kBusy while
  // any of it is mapped. Has no deadline.
  absl::StatusOr<BundleInfo> Move(std::string_view name, std::string_view device = {},
                                  const MoveOptions& options = {}) const;
  // The current version, and who holds it.
  absl::StatusOr<BundleDescription> DescribeBundle(std::string_view name) const;
  // Sorted by name.
  absl::StatusOr<std::vector<BundleInfo>> List(std::string_view prefix = {}) const;
  // Frees the name. Those who have the bundle open or mapped keep it until they let go.
  absl::StatusOr<UnpublishResult> Unpublish(std::string_view name,
                                            const UnpublishOptions& options = {}) const;

  // None of these five has a deadline.
  // 64 hexadecimal digits, the same on every daemon that has the same content. It wakes nothing.
  absl::StatusOr<std::string> Digest(std::string_view name) const;
  // Wakes a bundle, and keeps it and its later versions resident until Unlock.
  absl::StatusOr<BundleInfo> Lock(std::string_view name) const;
  absl::StatusOr<BundleInfo> Unlock(std::string_view name) const;
  // Evicts a bundle now. Fails with Reason::kBusy while it is locked or in use.
  absl::StatusOr<BundleInfo> Demote(std::string_view name, const DemoteOptions& options = {}) const;
  // Evicts bundles until a device has `size` bytes free for memory that this process allocates by
  // itself, and returns how many it has. Nothing keeps others from taking them.
  absl::StatusOr<std::uint64_t> MakeRoom(std::uint64_t size,
                                         const MakeRoomOptions& options = {}) const;

  // Goes on after the daemon has restarted or the lease has ended, and otherwise does nothing.
  // Waits for the daemon, by default for the options' reconnect_timeout, and takes a new lease.
  // Open bundles and their tensors work again if their version is still published, and otherwise
  // say that it is lost. All else that the client had in the daemon is gone; mappings never stopped
  // working. After a restart, the calls that name no object of the old lease do this by themselves,
  // as do mapping and remapping a bundle; but not EndLease, RecordEvent or Synchronize.
  absl::Status Reconnect(std::optional<std::chrono::milliseconds> timeout = {}) const;
  // Ends the lease now, for all copies. Repeating it is harmless.
  absl::Status Close() const;

 private:
  friend struct internal::PrivateAccess;
  explicit Client(std::shared_ptr<internal::Connection> connection)
      : connection_(std::move(connection)) {}

  std::shared_ptr<internal::Connection> connection_;
};

}  // namespace gpumemd
