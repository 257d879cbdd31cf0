#pragma once

#include <grpcpp/generic/generic_stub.h>

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/sync/wait.h"

namespace gpumemd::server {

// A call to another daemon: one request, and its responses as they are on the wire. Unlike gRPC's
// blocking calls, a wait for one can be interrupted, and has a time limit of its own. Errors are as
// in PeerLink. Destroying it cancels the call. Not thread-safe.
class OutgoingCall {
 public:
  struct Route {
    std::shared_ptr<grpc::Channel> channel;
    std::string peer;  // For errors.
    std::string token;
    std::chrono::milliseconds timeout;
  };

  OutgoingCall(const Route& route, const std::string& method, const std::string& request);
  OutgoingCall(const OutgoingCall&) = delete;
  OutgoingCall& operator=(const OutgoingCall&) = delete;
  ~OutgoingCall();

  // False at the end of a call that has succeeded. After that or an error, it is not called again.
  absl::StatusOr<bool> Read(grpc::ByteBuffer& response, Interrupt interrupt);

 private:
  // Waits for the operation that was just begun, and returns whether it succeeded.
  absl::StatusOr<bool> Await(Interrupt interrupt);
  absl::Status Outcome(const grpc::Status& status) const;

  const std::string peer_;
  const std::chrono::milliseconds timeout_;
  const grpc::Slice request_;
  grpc::ClientContext context_;
  grpc::CompletionQueue queue_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  bool started_ = false;
  bool finished_ = false;
};

}  // namespace gpumemd::server
