#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "client/core/close_on_fork_fd.h"
#include "common/base/descriptor_socket.h"
#include "common/base/stripes.h"

namespace gpumemd::core {

class Session;

// A connection to the descriptor socket that carries one transfer's call at a time, and perhaps has
// a slot of pinned staging; see ExportResponse in memory.proto. A forked child has neither. Each
// method waits on behalf of a stripe. Not thread-safe.
class Channel {
 public:
  static StatusOr<std::unique_ptr<Channel>> Open(Session& session, bool with_slot,
                                                 const Stripe& stripe);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  // kTransferSlotBytes of memory, or null.
  std::byte* slot() const { return slot_; }
  // Whether the daemon has yet to hang up.
  bool IsOpen() const;

  // After a failure the daemon may still use the slot, so the channel must not be used again.
  StatusOr<Packet> Call(const std::string& command, const Stripe& stripe);

 private:
  Channel(Session& session, UniqueFd socket) : session_(session), socket_(std::move(socket)) {}

  Session& session_;
  const CloseOnForkFd socket_;
  std::byte* slot_ = nullptr;
};

}  // namespace gpumemd::core
