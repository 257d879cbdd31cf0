#include <google/protobuf/empty.pb.h>
#include <google/protobuf/wrappers.pb.h>

#include "client/cpp/session/transport.h"
#include "common/status.h"
#include "gpumemd/client.h"

namespace gpumemd {

absl::StatusOr<bool> Client::CheckHealth(std::string_view address, const ClientOptions& options) {
  ASSIGN_OR_RETURN(const auto session,
                   internal::OpenSession(address, options, /*with_token=*/false));
  internal::Transport transport(*session, options);
  // On the wire these two equal grpc.health.v1's messages, which gRPC for C++ does not ship.
  const google::protobuf::Empty whole_server;
  google::protobuf::Int32Value status;
  RETURN_IF_ERROR(transport.Run(
      {.timeout = options.timeout, .diagnose_tls = true}, [&](internal::Attempt& attempt) {
        return attempt.Unary("/grpc.health.v1.Health/Check", whole_server, status);
      }));
  constexpr int kServing = 1;
  return status.value() == kServing;
}

}  // namespace gpumemd
