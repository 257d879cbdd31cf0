#pragma once

#include <sys/types.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cpp/drops.h"
#include "client/cpp/lease.h"
#include "client/cpp/local/mapper.h"
#include "client/cpp/local/staging.h"
#include "client/cpp/recovery.h"
#include "client/cpp/sequence_numbers.h"
#include "common/address.h"
#include "common/executor.h"
#include "common/status.h"
#include "gpumemd/client.h"

namespace grpc {
class Status;
}

namespace gpumemd::internal {

struct Attempt;
class Transport;

// The most that a destructor waits for the daemon.
inline constexpr std::chrono::milliseconds kBriefTimeout = std::chrono::seconds(5);

// For a call that is expected to take long.
struct CallOptions {
  // Added to the client's timeout. None means no deadline.
  std::optional<std::chrono::milliseconds> extra = std::chrono::milliseconds::zero();
  // Cancels the call.
  std::stop_token stop = {};
};

// A lease, kept alive, and the calls made under it. Thread-safe.
class Connection {
 public:
  static absl::StatusOr<std::shared_ptr<Connection>> Open(std::string_view address,
                                                          const ClientOptions& options);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  const Address& address() const;
  const ClientOptions& options() const { return options_; }
  // The current one. It stays valid for as long as the connection, so its address identifies it.
  const Lease& lease() const { return *lease_; }
  const DaemonInfo& info() const { return lease().info(); }
  OpenedBundles& opened() { return opened_; }
  Drops& drops() { return drops_; }
  Mapper& mapper() { return mapper_; }
  Staging& staging() { return staging_; }
  Executor& executor() { return executor_; }
  // The deadline of calls that nobody asked for.
  std::chrono::milliseconds brief_timeout() const {
    return std::min(options_.timeout, kBriefTimeout);
  }
  // For a v1::Write.
  std::uint64_t NewWriteId() { return ++last_write_id_; }
  // An error if the connection is closed, or belongs to the parent of this process.
  absl::Status CheckUsable() const;

  // Makes the unary call that `request` is named for. It takes effect at most once. If its reply
  // never comes, what it created is given back.
  template <typename Response>
  absl::StatusOr<Response> Call(const google::protobuf::Message& request) {
    Response response;
    RETURN_IF_ERROR(Call(request, response));
    return response;
  }
  absl::Status Call(const google::protobuf::Message& request, google::protobuf::Message& response,
                    const CallOptions& options = {});
  // Like Call, for a streaming call that begins with `request`. `body` makes it from start to end
  // each time.
  absl::Status CallStreaming(const google::protobuf::Message& request,
                             absl::FunctionRef<grpc::Status(Attempt&)> body,
                             const CallOptions& options = {});
  // One try at a unary call, with a short deadline and no sequence number.
  absl::Status CallBriefly(const google::protobuf::Message& request,
                           google::protobuf::Message& response);
  // One try at a batch that runs after all the calls that were given up have stopped. It neither
  // stops those that are still awaited, nor waits for them.
  absl::Status CleanUp(const v1::BatchRequest& request, v1::BatchResponse& response,
                       std::optional<std::chrono::milliseconds> timeout,
                       const std::stop_token& stop);
  // A call for bulk data, without a deadline, on one of the options' connections. It may take
  // effect again when it is retried, but never after a later call.
  absl::Status Transfer(int connection, absl::FunctionRef<grpc::Status(Attempt&)> body);
  // Ends such calls even if the daemon is paused.
  void SeverTransfers();
  // Returns `status`, or its cause if it is a cancellation that `stop` did not ask for. The daemon
  // cannot say why it cancels a call, but the next one tells. Call and CallStreaming do this.
  absl::Status Explain(absl::Status status, const std::stop_token& stop);

  // Waits up to `timeout` for a daemon, and opens a new lease unless it knows the current one.
  absl::Status ReplaceEndedLease(std::chrono::milliseconds timeout, const std::stop_token& stop);
  // Gives a TCP channel a moment to connect.
  void AwaitChannel();
  absl::Status Close();

 private:
  Connection(std::unique_ptr<Transport> transport, ClientOptions options);

  absl::Status OpenLease();
  absl::Status TryToReplaceEndedLease();
  void RenewUntil(const std::stop_token& stop, std::chrono::milliseconds interval);

  const pid_t process_;
  const ClientOptions options_;
  const std::unique_ptr<Transport> transport_;
  std::atomic<const Lease*> lease_ = nullptr;
  SequenceNumbers sequence_;
  std::atomic<std::uint64_t> last_write_id_ = 0;
  std::atomic<bool> closed_ = false;
  Drops drops_{*this};
  Mapper mapper_{*this};
  Staging staging_{*this};
  OpenedBundles opened_;
  Executor executor_;  // For the stripes of transfers.

  std::mutex mutex_;                            // Guards what follows.
  std::vector<std::unique_ptr<Lease>> leases_;  // All that there have been.
  std::jthread renewer_;                        // For TCP.
};

}  // namespace gpumemd::internal
