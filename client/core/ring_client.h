#pragma once

#include <memory>
#include <string_view>

#include "client/core/close_on_fork_fd.h"
#include "client/core/wait_limits.h"
#include "common/base/descriptor_socket.h"
#include "common/base/ring.h"

namespace gpumemd::core {

class Session;

// The client's end of a ring, and the pinned staging that it has; see ring_protocol.h. A forked
// child has neither. Not thread-safe, but one thread may post while another receives.
class RingClient {
 public:
  static StatusOr<std::unique_ptr<RingClient>> Open(Session& session, const WaitLimits& limits);

  template <typename... Fields>
  void Post(ring::Kind kind, const Fields&... fields) {
    ring_.Post(kind, fields...);
  }
  // Posts the message, unless it is too large for a ring. Returns whether it did.
  template <typename... Fields>
  bool PostIfFits(ring::Kind kind, const Fields&... fields) {
    if (!ring::Endpoint::Fits(fields...)) return false;
    Post(kind, fields...);
    return true;
  }
  // Wakes the daemon's end if it sleeps, so that it reads what was posted. Thread-safe.
  void Wake() { ring_.Wake(); }
  // Waits for the next kPart or kReply. Fails with the daemon's error, or if the wait ends early.
  StatusOr<ring::Message> Receive(const WaitLimits& limits);

  // Replaces the staging. After a failure there is none.
  Status Stage(std::uint64_t size, const WaitLimits& limits);
  MutableBytes staging() const;

  // Whether the daemon has closed it.
  bool hung_up() const { return hung_up_; }
  // Whether the daemon may still be busy with a call, or have staging that this side does not.
  // Only closing the ring ends that.
  bool abandoned() const { return abandoned_; }
  void set_abandoned(bool abandoned) { abandoned_ = abandoned; }

 private:
  using Mapped = std::unique_ptr<void, ring::Unmapper>;

  RingClient(Session& session, std::unique_ptr<CloseOnForkFd> socket, Mapped memory);

  Session& session_;
  const std::unique_ptr<CloseOnForkFd> socket_;
  const Mapped memory_;
  ring::Endpoint ring_;
  Mapped staging_;
  bool hung_up_ = false;
  bool abandoned_ = false;
};

}  // namespace gpumemd::core
