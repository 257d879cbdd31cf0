#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/private_socket.h"

namespace gpumemd::internal {

// A connection to a daemon's descriptor socket. The daemon keeps what was mapped through it until
// it closes, so each mapping shares ownership of it, and a forked child loses it. Thread-safe.
class DescriptorClient {
 public:
  static absl::StatusOr<std::shared_ptr<DescriptorClient>> Connect(
      const std::string& grpc_path, std::chrono::milliseconds timeout);
  explicit DescriptorClient(UniqueFd socket) : socket_(std::move(socket)) {}

  // Redeems a ticket, and passes each of its `count` descriptors to `use`, with its index.
  absl::Status Map(const std::string& ticket, std::size_t count,
                   absl::FunctionRef<absl::Status(std::size_t, int)> use);
  // Also cancels a ticket that was not redeemed. Waits at most `timeout` for the reply.
  void Release(const std::string& ticket, std::chrono::milliseconds timeout);

  // Whether a reply went missing, after which replies cannot be matched to requests.
  bool broken() const { return broken_; }
  bool inherited() const { return process_ != ::getpid(); }

 private:
  const pid_t process_ = ::getpid();
  PrivateSocket socket_;
  std::atomic<bool> broken_ = false;
  std::mutex mutex_;  // Held from a request to the end of its reply.
};

}  // namespace gpumemd::internal
