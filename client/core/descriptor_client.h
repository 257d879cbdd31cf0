#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "client/core/close_on_fork_fd.h"
#include "client/core/export.h"
#include "client/core/wait_limits.h"
#include "common/base/descriptor_socket.h"
#include "common/base/status.h"

namespace gpumemd::core {

// Connects to the descriptor socket beside a gRPC socket. Fails with Reason::kNotLocal.
StatusOr<UniqueFd> ConnectToDescriptorSocket(const std::string& grpc_path);

// A connection to a daemon's descriptor socket, and the lock file that tells later daemons which of
// its mappings live; see ExportResponse in memory.proto. A mapping counts only while both are open,
// so each shares ownership of this, and a forked child loses both. Thread-safe.
class DescriptorClient {
 public:
  static StatusOr<std::shared_ptr<DescriptorClient>> Connect(const std::string& grpc_path,
                                                             std::chrono::milliseconds timeout);

  // Redeems a ticket, and passes the descriptor of each block to `use`, with its index.
  Status Map(const ExportResponse& offer, const StopCheck& check_stop,
             const std::function<Status(std::size_t, int)>& use);
  // Tells the daemon that a ticket's blocks have been unmapped, or cancels a ticket that was never
  // redeemed. Waits at most 5 s for the reply.
  void Release(const std::string& ticket);

  // Whether a reply went missing, after which replies cannot be matched to requests.
  bool broken() const { return broken_; }

 private:
  DescriptorClient(std::string grpc_path, std::chrono::milliseconds timeout)
      : grpc_path_(std::move(grpc_path)), timeout_(timeout) {}

  // Replaces the socket, and forgets the lock file. Nothing may be mapped.
  Status Open();
  // The daemon hangs up on a connection that is slow to show its first ticket. If `failure` may be
  // that, connects again and returns true.
  bool ReopenAfter(const Status& failure);
  StatusOr<Packet> Request(const std::string& text, const StopCheck& check_stop);
  StatusOr<Packet> Receive(std::chrono::milliseconds timeout, const StopCheck& check_stop);
  // Takes the lock, and returns the first packet of the reply to "map".
  StatusOr<Packet> StartMapping(const ExportResponse& offer, const StopCheck& check_stop);
  Status FetchLockFile(const std::string& ticket, const StopCheck& check_stop);
  Status SetLock(std::uint64_t offset, bool locked) const;
  Status SendRelease(const std::string& ticket);

  const std::string grpc_path_;
  const std::chrono::milliseconds timeout_;
  std::atomic<bool> broken_ = false;

  std::mutex mutex_;  // Guards what follows. Held from a request to the end of its reply.
  std::optional<CloseOnForkFd> socket_;
  std::optional<CloseOnForkFd> lock_file_;
  std::map<std::string, std::uint64_t> mapped_;  // Each ticket's lock offset.
};

}  // namespace gpumemd::core
