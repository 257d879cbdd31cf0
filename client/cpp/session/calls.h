#pragma once

#include <chrono>
#include <optional>
#include <stop_token>

#include "absl/functional/function_ref.h"
#include "common/status.h"

namespace google::protobuf {
class Message;
}
namespace grpc {
class Status;
}
namespace gpumemd::v1 {
class BatchRequest;
class BatchResponse;
}  // namespace gpumemd::v1

namespace gpumemd::internal {

struct Attempt;
class Connection;

// How long a call may take.
struct CallOptions {
  // Added to the client's timeout. None means no deadline.
  std::optional<std::chrono::milliseconds> extra_timeout = std::chrono::milliseconds::zero();
  // Cancels the call.
  std::stop_token stop = {};
};

// The ways to make a call under a connection's lease. Thread-safe.
class Calls {
 public:
  explicit Calls(Connection& connection) : connection_(connection) {}

  // Makes the unary call that `request` is named for, through a ring if it can. It takes effect at
  // most once. If its reply never comes, what it created is given back.
  absl::Status Unary(const google::protobuf::Message& request, google::protobuf::Message& response,
                     const CallOptions& options = {});
  // Makes a streaming call that begins with `request`, with the guarantees of Unary. `body` makes
  // one whole attempt, and is called again for each retry.
  absl::Status Streaming(const google::protobuf::Message& request,
                         absl::FunctionRef<grpc::Status(Attempt&)> body,
                         const CallOptions& options = {});
  // One try at a unary call, with a short deadline and no sequence number.
  absl::Status TryOnce(const google::protobuf::Message& request,
                       google::protobuf::Message& response);
  // One try at a batch of releases, as TryOnce makes it, but through a ring if possible.
  absl::Status TryReleases(const v1::BatchRequest& request, v1::BatchResponse& response);
  // One try at a batch that runs after all the calls that were given up have stopped. It neither
  // stops those that are still awaited, nor waits for them.
  absl::Status TryCleanup(const v1::BatchRequest& request, v1::BatchResponse& response,
                          std::optional<std::chrono::milliseconds> timeout,
                          const std::stop_token& stop);
  // A call for bulk data, without a deadline, on one of the options' connections. It may take
  // effect again when it is retried, but never after a later call.
  absl::Status Transfer(int connection, absl::FunctionRef<grpc::Status(Attempt&)> body);
  // Returns `status`, unless it is a cancellation that `stop` did not ask for. The daemon cannot
  // say why it cancels a call, so this makes another and returns its error. Unary and Streaming do
  // so by themselves.
  absl::Status ExplainCancellation(absl::Status status, const std::stop_token& stop);

 private:
  Connection& connection_;
};

}  // namespace gpumemd::internal
