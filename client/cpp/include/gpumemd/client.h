// The gpumemd client library. It is static and needs C++20: link gpumemd::client.
//
//   const gpumemd::Client client = gpumemd::Client::Connect().value();
//   const gpumemd::Buffer buffer = client.Upload(std::as_bytes(std::span(values))).value();
//
// These rules hold for all of its headers.
//
// ERRORS. Failures are returned as an absl::Status, not thrown. The message is for people, and
// gives the values involved. Programs should test ReasonOf(status). Comments name only the reasons
// that are peculiar to a method; reason.h lists all.
//
// THREADS AND LIFETIME. Every class but Batch and TestDaemon is thread-safe. Copies of an object
// share one resource, which is released with the last copy. Objects keep their Client's connection
// alive, so they may be destroyed in any order.
//
// TIMEOUTS. Each call has the deadline ClientOptions::timeout, unless its comment says otherwise.
// If a call times out, is stopped or loses its connection, the client releases whatever the daemon
// made for it: in the background as soon as the daemon answers, and before the next call. One
// exception: a batch or a manifest that is too large for a Unix socket's buffer waits for a daemon
// that is paused.
//
// RESTARTS. Mappings keep working while the daemon restarts. Client::Reconnect says what else does.
//
// EFFECTS ON THE PROCESS. The first connection turns off Abseil's deadlock detection, which
// distributions leave on and which slows every gRPC call. The first large download over gRPC
// allocates and frees an untouched block of 30 MiB, so that glibc keeps gRPC's receive buffers and
// does not fault them in again; each malloc arena may then keep up to 60 MiB of free memory. A
// program's own malloc settings override that.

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
  // The deadline of each call. Transfers and loads have no deadline, but fail with Reason::kTimeout
  // if they make no progress for this long. Waits for a name go by their WaitOptions instead.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  // How long a call is retried after a TCP connection breaks, and how long it waits for a daemon
  // that is restarting. A retried call never takes effect twice.
  std::chrono::milliseconds reconnect_timeout = std::chrono::seconds(10);
  // Over TCP: how long the daemon keeps the lease after it last heard from the client, which renews
  // it in the background. Zero asks for the daemon's default. Over a Unix socket the lease has no
  // TTL, and ends when the client's process does.
  std::chrono::milliseconds ttl = {};
  // The most gRPC connections that one large transfer is spread over: from 1 to 64. More than the
  // default gain nothing on one host, where they take CPUs from the daemon.
  int connections = 12;
  // Over a Unix socket, send transfers and the calls about buffers, streams, events and plans
  // through shared memory instead of gRPC. Results, errors and order are the same either way. Each
  // call in flight takes one of up to 32 rings; further calls, and requests over 32 KiB, use gRPC.
  // A waiting thread spins for up to 100 microseconds before it sleeps.
  bool shared_memory = true;
  // Names the client in logs and ListLeases. Empty means the program's name and process id.
  std::string label = {};

  // Credentials. Each option that is not set comes from the environment: `token_file` from
  // GPUMEMD_TOKEN_FILE, and so on.

  // A tenant's bearer token, or a file that holds it and is read again when it changes.
  std::string token = {};
  std::string token_file = {};
  // Use TLS over TCP. `ca` and `cert` imply it. A Unix socket never uses it.
  std::optional<bool> tls = {};
  // A PEM file of the authorities to trust, in place of the system's.
  std::string ca = {};
  // PEM files with this client's certificate and private key, read for each new connection.
  std::string cert = {};
  std::string key = {};
  // The name that the daemon's certificate must have, if not the address's host.
  std::string server_name = {};
  // Allow sending the token without TLS to an address that is not loopback.
  std::optional<bool> plaintext_token = {};
};

// How a client's large uploads and downloads travel. Buffer::Upload describes both ways.
struct TransferPath {
  enum class Kind : std::uint8_t { kGrpc, kSharedMemory };

  Kind kind = Kind::kGrpc;
  // Why it is that way, in words for people.
  std::string cause;
};

// A connection to a daemon, and the lease that owns the client's buffers, streams, events, plans
// and claims. Copies share both. The lease ends at Close, or when the last copy and every object
// made through it have been destroyed.
//
// In a forked child every call fails with Reason::kForked, and destructors release nothing of the
// parent's.
class Client {
 public:
  // Connects and opens a lease. `address` is "unix:PATH" or "HOST:PORT". Empty means
  // $GPUMEMD_ADDRESS, or else the default socket.
  //
  // Fails with Reason::kUnreachable if no daemon answers. Refused credentials and a failed TLS
  // handshake give Reason::kUnauthenticated, without retries; to name the handshake's fault, the
  // library makes one more connection, of at most 2 s.
  static absl::StatusOr<Client> Connect(std::string_view address = {},
                                        const ClientOptions& options = {});
  // Asks, by gRPC's health protocol, whether the daemon can serve. Needs no lease and sends no
  // token.
  static absl::StatusOr<bool> CheckHealth(std::string_view address = {},
                                          const ClientOptions& options = {});

  // Moving copies, so a moved-from object stays valid.
  Client(const Client&) = default;
  Client& operator=(const Client&) = default;

  std::string address() const;
  // What the daemon reported when the current lease was opened. The reference stays valid while the
  // Client lives.
  const DaemonInfo& info() const;
  // Finds out, by trying, how a large upload or download would travel now.
  TransferPath transfer_path() const;
  // Lists the daemon's devices, the default one first.
  absl::StatusOr<std::vector<DeviceInfo>> ListDevices() const;
  // Reports the memory use of the client's tenant, or for an admin that of the whole daemon.
  absl::StatusOr<Usage> GetUsage() const;
  // Lists who holds memory, oldest lease first: in the client's tenant, or for an admin in all.
  absl::StatusOr<std::vector<LeaseInfo>> ListLeases() const;
  // Ends any client's lease, by its LeaseInfo::id. Only for admins. That client's mappings stay
  // until it drops them.
  absl::Status EndLease(std::uint64_t id) const;

  // Allocates `size` zeroed bytes, aligned to 256. If the device is full, the daemon first evicts
  // bundles that nobody uses. Fails with Reason::kOutOfMemory, kUnknownDevice or kPinningRefused.
  absl::StatusOr<Buffer> Allocate(std::uint64_t size, const AllocateOptions& options = {}) const;
  // Allocates a buffer and uploads `data` to it.
  absl::StatusOr<Buffer> Upload(std::span<const std::byte> data,
                                const AllocateOptions& options = {},
                                const Progress& progress = {}) const;
  // Makes a buffer of this client's own from the Buffer::handle of any client of the same tenant.
  // The memory then lives until both have been released.
  absl::StatusOr<Buffer> Retain(std::string_view handle, const ViewOptions& options = {}) const;
  // Runs a batch in one round trip. The result has its status.
  BatchResult Run(const Batch& batch) const;
  // Maps several buffers as Buffer::Map does, but each of the daemon's blocks only once. No mapping
  // is unmapped until all of them have been destroyed.
  absl::StatusOr<std::vector<Mapping>> Map(std::span<const Buffer> buffers,
                                           const MapOptions& options = {}) const;

  // Checks a copy between two layouts, and prepares it for any number of runs.
  absl::StatusOr<CopyPlan> CreateCopyPlan(const CopySpec& spec) const;

  // Creates a stream. An empty device means the default one.
  absl::StatusOr<Stream> CreateStream(std::string_view device = {}) const;
  // Returns an event that completes when the work now queued on the default streams has.
  absl::StatusOr<Event> RecordEvent() const;
  // Makes later work on the default streams wait for `event`. Does not block.
  absl::Status WaitEvent(const Event& event) const;
  // Refers to another client's event by its Event::id. Makes no call. Only its owner releases it.
  Event BorrowEvent(std::string_view id) const;
  // Waits for this process's kernels on the GPUs whose memory it has mapped, and then for all work
  // that the client has queued on any stream. Reports the first failure of that work, once. After a
  // restart it fails until the client has a new lease, as queued work may have been lost.
  absl::Status Synchronize() const;

  // Publishes `tensors` as the new version of `name`, all or nothing. It synchronizes first. Unless
  // `options.copy` is set, the tensors' memory becomes read-only through every handle. The bundle
  // outlives this client: it is freed once it has been unpublished or replaced and nobody holds it.
  //
  // A bundle never has part of an upload or a copy, however many calls carry that: it has the old
  // bytes or the new, or this fails with Reason::kBusy.
  absl::StatusOr<BundleInfo> Publish(std::string_view name, const Tensors& tensors,
                                     const PublishOptions& options = {}) const;
  // Reads a model and publishes it as `name`. A new version is made only if the files have changed.
  // After a failure the name is as it was. Loads of one name take turns, and waiting for that does
  // not count against the timeout.
  //
  // `path` names a safetensors, GGUF or .npy file, a sharded checkpoint's index, a model's folder,
  // or ORG/NAME[@REVISION] in a Hugging Face cache. Unless `options.upload` is set, it is relative
  // to one of info().model_roots, or absolute and inside one, or an hf://, s3://, https:// or
  // gpumemd:// URL beneath one.
  //
  // Fails with Reason::kUnknownFile, kBadFile, kPermissionDenied, kSourceFailed or kOutOfMemory.
  absl::StatusOr<LoadResult> Load(std::string_view name, std::string_view path,
                                  const LoadOptions& options = {}) const;
  // Opens the current version of `name`, which stays resident while it is held. A demoted bundle is
  // woken first, without a deadline. Fails with Reason::kUnknownBundle.
  absl::StatusOr<Bundle> Open(std::string_view name) const;
  // Waits until `name` exists, or until this client is granted the claim to build it. This is
  // OpenOrBuild in steps: publish if the claim is granted(), and then open.
  absl::StatusOr<gpumemd::Claim> Claim(std::string_view name,
                                       const WaitOptions& options = {}) const;
  // Opens `name`. If it does not exist, one of the clients that ask calls `build` and publishes the
  // result while the others wait. If that one fails or dies, the next takes over.
  // `publish.expected_version` is ignored. Read-only credentials suffice if the name exists.
  absl::StatusOr<Bundle> OpenOrBuild(std::string_view name,
                                     const std::function<absl::StatusOr<Tensors>()>& build,
                                     const PublishOptions& publish = {},
                                     const WaitOptions& wait = {}) const;
  // Waits until `name` has a version other than `after_version`. After a restart that can be a
  // lower one, so compare versions only for equality.
  absl::StatusOr<BundleInfo> WaitForVersion(std::string_view name,
                                            std::uint64_t after_version = kAbsent,
                                            const WaitOptions& options = {}) const;
  // Moves a bundle's memory to `device`, or if that is empty back to where it was published, and
  // frees the old memory. The version stays the same, and open buffers follow the move. Has no
  // deadline. Fails with Reason::kBusy while any of the bundle is mapped.
  absl::StatusOr<BundleInfo> Move(std::string_view name, std::string_view device = {},
                                  const MoveOptions& options = {}) const;
  // Describes the current version of `name` and who holds it, without waking it.
  absl::StatusOr<BundleDescription> DescribeBundle(std::string_view name) const;
  // Lists the tenant's bundles whose names start with `prefix`, sorted by name.
  absl::StatusOr<std::vector<BundleInfo>> List(std::string_view prefix = {}) const;
  // Removes a name. Clients that have the bundle open or mapped keep it until they release it.
  absl::StatusOr<UnpublishResult> Unpublish(std::string_view name,
                                            const UnpublishOptions& options = {}) const;

  // Hashes a bundle's content, without waking it. The 64 hexadecimal digits are the same on every
  // daemon that has the same content. Has no deadline.
  absl::StatusOr<std::string> Digest(std::string_view name) const;
  // Wakes a bundle, and keeps it and its later versions resident until Unlock. Has no deadline.
  absl::StatusOr<BundleInfo> Lock(std::string_view name) const;
  // Lets a bundle be evicted again. Has no deadline.
  absl::StatusOr<BundleInfo> Unlock(std::string_view name) const;
  // Evicts a bundle now. Has no deadline. Fails with Reason::kBusy while it is locked or in use.
  absl::StatusOr<BundleInfo> Demote(std::string_view name, const DemoteOptions& options = {}) const;
  // Evicts bundles until a device has `size` bytes free, for memory that this process allocates by
  // itself, and returns the free bytes. They are not reserved: others may take them. Has no
  // deadline.
  absl::StatusOr<std::uint64_t> MakeRoom(std::uint64_t size,
                                         const MakeRoomOptions& options = {}) const;

  // Takes a new lease if the daemon has restarted or the lease has ended, and otherwise does
  // nothing. Waits up to `timeout` for the daemon, by default ClientOptions::reconnect_timeout.
  //
  // Afterwards an open Bundle and its tensors work as before if their version is still published,
  // as after a restart it is if a keeper held it (BundleInfo::kept). Any other Bundle, and all
  // other buffers, streams, events, plans and claims, fail from then on: after a restart with
  // Reason::kOtherDaemon. Releasing them is harmless.
  //
  // After a restart, calls that name no object of the old lease reconnect by themselves, and so do
  // Bundle::Map and BundleMapping::Remap. EndLease, RecordEvent and Synchronize do not. A lease
  // that timed out or that an admin ended is replaced only by this method.
  absl::Status Reconnect(std::optional<std::chrono::milliseconds> timeout = {}) const;
  // Ends the lease now, for all copies. Mappings stay valid. Repeating it is harmless.
  absl::Status Close() const;

 private:
  friend struct internal::PrivateAccess;
  explicit Client(std::shared_ptr<internal::Connection> connection)
      : connection_(std::move(connection)) {}

  std::shared_ptr<internal::Connection> connection_;
};

}  // namespace gpumemd
