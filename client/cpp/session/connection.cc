#include "client/cpp/session/connection.h"

#include "client/core/gpu.h"
#include "client/cpp/session/transport.h"

namespace gpumemd::internal {

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(std::string_view address,
                                                             const ClientOptions& options) {
  ASSIGN_OR_RETURN(auto session, OpenSession(address, options, /*with_token=*/true));
  const auto destroy = [](Connection* connection) {
    // A forked child has none of the threads, and shares the parent's sockets.
    if (!connection->session_->inherited()) delete connection;
  };
  std::shared_ptr<Connection> connection(new Connection(std::move(session), options), destroy);
  RETURN_IF_ERROR(connection->leases_.Open());
  return connection;
}

Connection::Connection(std::shared_ptr<core::Session> session, ClientOptions options)
    : session_(std::move(session)),
      options_(std::move(options)),
      transport_(std::make_unique<Transport>(*session_, options_)) {}

Connection::~Connection() { Close().IgnoreError(); }

absl::Status Connection::Close() {
  if (session_->inherited() || closed_.exchange(true)) return absl::OkStatus();
  session_->Close();
  return leases_.current() != nullptr ? leases_.Close() : absl::OkStatus();
}

absl::Status WaitForKernels(const Connection& connection) {
  RETURN_IF_ERROR(connection.CheckUsable());
  return core::WaitForKernels();
}

}  // namespace gpumemd::internal
