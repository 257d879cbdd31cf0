#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/close_on_fork_fd.h"
#include "common/descriptor_socket.h"
#include "gpumemd/v1/memory.pb.h"

namespace gpumemd::internal {

// A connection to a daemon's descriptor socket, and the lock file that tells later daemons which of
// its mappings live; see ExportResponse in memory.proto. A mapping counts only while both are open,
// so each shares ownership of this, and a forked child loses both. Thread-safe.
class DescriptorClient {
 public:
  static absl::StatusOr<std::shared_ptr<DescriptorClient>> Connect(
      const std::string& grpc_path, std::chrono::milliseconds timeout);

  // Redeems a ticket, and passes the descriptor of each block to `use`, with its index.
  absl::Status Map(const v1::ExportResponse& offer,
                   absl::FunctionRef<absl::Status(std::size_t, int)> use);
  // The blocks must be unmapped. Also cancels a ticket that was not redeemed. Waits at most
  // `timeout` for the reply.
  void Release(const std::string& ticket, std::chrono::milliseconds timeout);

  // Whether a reply went missing, after which replies cannot be matched to requests.
  bool broken() const { return broken_; }
  bool inherited() const { return process_ != ::getpid(); }

 private:
  DescriptorClient(std::string path, std::chrono::milliseconds timeout)
      : path_(std::move(path)), timeout_(timeout) {}

  // Replaces the socket, and forgets the lock file. Nothing may be mapped.
  absl::Status Open();
  // The daemon hangs up on a connection that is slow to show its first ticket. If `failure` may be
  // that, connects again and returns true.
  bool ReopenAfter(const absl::Status& failure);
  absl::StatusOr<Packet> Request(const std::string& text);
  absl::StatusOr<Packet> Receive();
  // Takes the lock, and returns the first packet of the reply to "map".
  absl::StatusOr<Packet> StartMapping(const v1::ExportResponse& offer);
  absl::Status FetchLockFile(const std::string& ticket);
  absl::Status SetLock(std::uint64_t offset, bool locked) const;
  absl::Status SendRelease(const std::string& ticket, std::chrono::milliseconds timeout);

  const pid_t process_ = ::getpid();
  const std::string path_;
  const std::chrono::milliseconds timeout_;
  std::atomic<bool> broken_ = false;

  std::mutex mutex_;  // Guards what follows. Held from a request to the end of its reply.
  std::optional<CloseOnForkFd> socket_;
  std::optional<CloseOnForkFd> lock_file_;
  std::map<std::string, std::uint64_t> mapped_;  // Each ticket's lock offset.
};

}  // namespace gpumemd::internal
