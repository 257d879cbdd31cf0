#pragma once

#include <grpcpp/server_context.h>

#include <stop_token>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/dispatch/call_context.h"

namespace gpumemd::server {

// A gRPC call, as the dispatcher sees it.
class GrpcContext final : public CallContext {
 public:
  explicit GrpcContext(grpc::ServerContext& context) : context_(context) {}

  std::optional<std::string_view> Metadata(std::string_view key) const override;
  std::vector<std::string> CertificateNames() const override;
  std::string Peer() const override;
  bool IsCancelled() const override { return context_.IsCancelled(); }
  void Cancel() override { context_.TryCancel(); }

  // Makes `status` the result of the call.
  grpc::Status Conclude(const absl::Status& status);

 private:
  grpc::ServerContext& context_;
};

// Returns when the client has gone, `stop` is requested, or `keep_waiting` is false.
void WaitWhileAttached(const CallContext& context, const std::stop_token& stop,
                       absl::FunctionRef<bool()> keep_waiting);

}  // namespace gpumemd::server
