#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/impl/rpc_method.h>
#include <grpcpp/support/sync_stream.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/core/close_on_fork_fd.h"
#include "client/core/session.h"
#include "gpumemd/client.h"

namespace google::protobuf {
class MessageLite;
}

namespace gpumemd::internal {

inline constexpr std::chrono::milliseconds kReconnectStep(100);

// Checks the options. Connects to nothing yet.
absl::StatusOr<std::shared_ptr<core::Session>> OpenSession(std::string_view address,
                                                           const ClientOptions& options,
                                                           bool with_token);

// One try at a call.
struct Attempt {
  // `path` is "/package.Service/Method".
  grpc::Status Unary(const std::string& path, const google::protobuf::MessageLite& request,
                     google::protobuf::MessageLite& response);

  // These two do what generated stubs do, but for any message type, undecoded bytes included.
  template <typename Request, typename Response>
  std::unique_ptr<grpc::ClientWriter<Request>> Writer(const char* path, Response& response) {
    using Factory = grpc::internal::ClientWriterFactory<Request>;
    const grpc::internal::RpcMethod method(path, grpc::internal::RpcMethod::CLIENT_STREAMING);
    return std::unique_ptr<grpc::ClientWriter<Request>>(
        Factory::Create(channel.get(), method, &context, &response));
  }
  template <typename Response, typename Request>
  std::unique_ptr<grpc::ClientReader<Response>> Reader(const char* path, const Request& request) {
    using Factory = grpc::internal::ClientReaderFactory<Response>;
    const grpc::internal::RpcMethod method(path, grpc::internal::RpcMethod::SERVER_STREAMING);
    return std::unique_ptr<grpc::ClientReader<Response>>(
        Factory::Create(channel.get(), method, &context, request));
  }

  // After a failure: whether the daemon sent the error, as opposed to gRPC making it up.
  bool refused() const;

  std::shared_ptr<grpc::Channel> channel;
  grpc::ClientContext context;
};

// The gRPC channels to one daemon: credentials, deadlines, retries, and errors in the library's
// terms. Thread-safe.
class Transport {
 public:
  using Clock = std::chrono::system_clock;

  // How a call is made.
  struct Route {
    // 0 is for calls; the others are for bulk data, and connect when first used.
    int channel = 0;
    // None means no deadline.
    std::optional<std::chrono::milliseconds> timeout;
    bool retry = false;
    // If the daemon is unreachable, check whether TLS is the cause. For a connection's first calls.
    bool diagnose_tls = false;
    // Cancels the call.
    std::stop_token stop = {};
  };

  // Connects to nothing yet. `session` must outlive it.
  Transport(core::Session& session, const ClientOptions& options);

  const Address& address() const { return address_; }
  // Makes the channel if need be.
  absl::StatusOr<std::shared_ptr<grpc::Channel>> Channel(int index);
  // Ends the connections for bulk data. A write that a paused daemon does not take cannot be
  // cancelled, and unlike TCP a Unix socket never times out.
  void SeverBulkChannels();
  // Gives a TCP channel for calls a moment to connect.
  void AwaitChannel();

  // Adds the token, if there is one. Run does so itself.
  void Authorize(Attempt& attempt);
  // Calls `body`, and again while the daemon is out of reach and `route` allows.
  absl::Status Run(const Route& route, absl::FunctionRef<grpc::Status(Attempt&)> body);
  // What a finished attempt's status means.
  absl::Status Interpret(const grpc::Status& status, const grpc::ClientContext& context) const;

 private:
  struct Link {
    std::shared_ptr<grpc::Channel> channel;
    // Null for TCP, where gRPC connects and reconnects.
    std::unique_ptr<core::CloseOnForkFd> socket;
  };

  // Makes the next call on a channel connect afresh.
  void Forget(int index, const std::shared_ptr<grpc::Channel>& failed);
  // Waits for a TCP channel to connect again, unless the route's stop or `give_up` comes first.
  void AwaitReconnection(const Route& route, Clock::time_point give_up);

  core::Session& session_;
  const Address& address_ = session_.address();
  const std::optional<core::TlsSettings>& tls_ = session_.tls();
  const std::chrono::milliseconds reconnect_timeout_;
  // Shared by all calls, so that they do not each wait out the reconnect timeout.
  std::atomic<Clock::time_point> broken_since_;

  std::mutex mutex_;  // Guards links_.
  std::vector<Link> links_;
};

}  // namespace gpumemd::internal
