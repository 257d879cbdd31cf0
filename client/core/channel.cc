#include "client/core/channel.h"

#include <poll.h>
#include <sys/mman.h>

#include "client/core/session.h"

namespace gpumemd::core {

StatusOr<std::unique_ptr<Channel>> Channel::Open(Session& session, bool with_slot,
                                                 const Stripe& stripe) {
  ASSIGN_OR_RETURN(UniqueFd socket, ConnectToDescriptorSocket(session.address().path()));
  std::unique_ptr<Channel> channel(new Channel(session, std::move(socket)));
  if (!with_slot) return channel;
  ASSIGN_OR_RETURN(const Packet reply, channel->Call("slot", stripe));
  if (reply.descriptors.empty()) return Error(Reason::kUnknown, "the daemon sent no slot");
  void* slot = ::mmap(nullptr, kTransferSlotBytes, PROT_READ | PROT_WRITE, MAP_SHARED,
                      reply.descriptors.front().get(), 0);
  if (slot == MAP_FAILED) return SystemError("cannot map host memory");
  channel->slot_ = static_cast<std::byte*>(slot);
  // A forked child would keep the memory alive, unused.
  ::madvise(slot, kTransferSlotBytes, MADV_DONTFORK);
  ::madvise(slot, kTransferSlotBytes, MADV_POPULATE_WRITE);
  return channel;
}

Channel::~Channel() {
  if (slot_ != nullptr) ::munmap(slot_, kTransferSlotBytes);
}

bool Channel::IsOpen() const {
  pollfd hangup{.fd = socket_.get(), .events = POLLRDHUP};
  return ::poll(&hangup, 1, 0) != 1;
}

StatusOr<Packet> Channel::Call(const std::string& command, const Stripe& stripe) {
  const auto deadline = std::chrono::steady_clock::now() + session_.timeout();
  const auto go_on = [&]() -> Status {
    // Read before the monitor runs, during which the answer may come.
    const bool late = std::chrono::steady_clock::now() >= deadline;
    stripe.moved(0);
    RETURN_IF_ERROR(session_.CheckUsable());
    if (stripe.stop.stop_requested()) return Error(Reason::kCancelled, "the transfer was stopped");
    if (!late) return OkStatus();
    return Error(
        Reason::kTimeout,
        "the transfer stood still: gpumemd at {} did not answer within the client's timeout",
        session_.address().ToString());
  };

  std::optional<SequenceNumbers::Call> call;
  while (!(call = session_.sequence().Begin(kMonitorInterval))) RETURN_IF_ERROR(go_on());
  StatusOr<Packet> reply = [&]() -> StatusOr<Packet> {
    RETURN_IF_ERROR(SendPacket(socket_.get(), command + session_.MetadataFor(*call)));
    while (!AwaitPacket(socket_.get(), kMonitorInterval)) RETURN_IF_ERROR(go_on());
    return ReceivePacket(socket_.get());
  }();
  session_.sequence().End(call->number);
  if (reply.ok()) RETURN_IF_ERROR(ErrorIn(*reply));
  return reply;
}

}  // namespace gpumemd::core
