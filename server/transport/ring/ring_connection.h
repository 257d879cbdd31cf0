#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/base/ring.h"
#include "server/dispatch/dispatcher.h"
#include "server/operations/striped_copy.h"

namespace gpumemd::server {

// Serves the calls that come as encoded messages, which are ring::kMethods.
struct EncodedMethod {
  std::string_view name;  // A constant.
  absl::Status (*serve)(Caller& caller, std::string_view request, std::string& response);
};
// Null if there is none of that name.
using MethodFinder = const EncodedMethod* (*)(std::string_view name);

// A connection to the descriptor socket that has become a ring; see ring_protocol.h. It has a
// thread to itself and waits only for its own client, so a client that stalls holds up nobody else.
// Not thread-safe.
class RingConnection {
 public:
  // Opens a ring for `request`, which is the whole packet. Sends the reply unless it fails.
  static absl::StatusOr<std::unique_ptr<RingConnection>> Open(const Dispatcher& dispatcher,
                                                              MethodFinder find_method, int socket,
                                                              std::string_view request);
  RingConnection(const RingConnection&) = delete;
  RingConnection& operator=(const RingConnection&) = delete;
  ~RingConnection();

  // Returns when the client or the engine has closed.
  void Serve();

 private:
  class Context;

  RingConnection(const Dispatcher& dispatcher, MethodFinder find_method, int socket,
                 std::shared_ptr<Lease> lease, std::unique_ptr<void, ring::Unmapper> memory);

  // Returns false if the client has hung up.
  bool SleepUntilMessage();
  // Each of these posts its replies, unless it fails.
  absl::Status ServeMessage(const ring::Message& message);
  absl::Status ServeCall(const ring::Message& message);
  absl::Status ServeStage(const ring::Message& message);
  absl::Status ServeTransfer(const ring::Message& message);
  absl::Status CopyStripes(Call& call, StripedCopy& copy);
  absl::Status PostParts(std::string_view response);
  // Returns a descriptor of the new staging memory. A `size` of 0 only frees the old.
  absl::StatusOr<UniqueFd> ReplaceStaging(Call& call, std::uint64_t size);

  const Dispatcher& dispatcher_;
  const MethodFinder find_method_;
  const int socket_;
  const std::shared_ptr<Lease> lease_;
  const std::string lease_token_;
  const std::unique_ptr<void, ring::Unmapper> memory_;
  ring::Endpoint ring_;
  std::optional<View> staging_;
  Ticket staging_export_;
};

}  // namespace gpumemd::server
