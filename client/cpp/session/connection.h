#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "client/core/session.h"
#include "client/cpp/session/calls.h"
#include "client/cpp/session/lease_manager.h"
#include "client/cpp/session/recovery.h"
#include "client/cpp/session/release_queue.h"
#include "client/cpp/transfer/pinned_ranges.h"
#include "gpumemd/client.h"

namespace gpumemd::internal {

class Transport;

// All that a client and the objects made through it share. Thread-safe.
class Connection {
 public:
  static absl::StatusOr<std::shared_ptr<Connection>> Open(std::string_view address,
                                                          const ClientOptions& options);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  const Address& address() const { return session_->address(); }
  const ClientOptions& options() const { return options_; }
  const Lease& lease() const { return *leases_.current(); }
  const DaemonInfo& info() const { return lease().info(); }

  core::Session& session() const { return *session_; }
  Transport& transport() const { return *transport_; }
  Calls& calls() { return calls_; }
  LeaseManager& leases() { return leases_; }
  ReleaseQueue& releases() { return releases_; }
  OpenedBundles& opened() { return opened_; }
  PinnedRanges& pinned() { return pinned_; }
  // How many calls are waiting in the daemon for a name.
  std::atomic<std::uint64_t>& long_polls() { return long_polls_; }

  // The deadline of the library's own calls, such as a destructor's release.
  std::chrono::milliseconds brief_timeout() const {
    return std::min<std::chrono::milliseconds>(options_.timeout, std::chrono::seconds(5));
  }
  // An id for a v1::Write that this connection has not used.
  std::uint64_t NewWriteId() { return ++last_write_id_; }
  // An error if the connection is closed, or belongs to the parent of this process.
  absl::Status CheckUsable() const { return session_->CheckUsable(); }

  absl::StatusOr<bool> ReleaseStaging() const {
    return session_->rings().ReleaseStaging({session_->timeout()});
  }

  // Calls::Unary, returning the response.
  template <typename Response>
  absl::StatusOr<Response> Call(const google::protobuf::Message& request,
                                const CallOptions& options = {}) {
    Response response;
    RETURN_IF_ERROR(calls_.Unary(request, response, options));
    return response;
  }

  absl::Status Close();

 private:
  Connection(std::shared_ptr<core::Session> session, ClientOptions options);

  const std::shared_ptr<core::Session> session_;
  const ClientOptions options_;
  const std::unique_ptr<Transport> transport_;
  std::atomic<std::uint64_t> last_write_id_ = 0;
  std::atomic<std::uint64_t> long_polls_ = 0;
  std::atomic<bool> closed_ = false;
  Calls calls_{*this};
  ReleaseQueue releases_{*this};
  PinnedRanges pinned_;
  OpenedBundles opened_;
  LeaseManager leases_{*this};
};

// Waits for this process's kernels, unless the connection cannot be used.
absl::Status WaitForKernels(const Connection& connection);

}  // namespace gpumemd::internal
