#include "client/core/ring_client.h"

#include <sys/mman.h>

#include "client/core/session.h"

namespace gpumemd::core {
namespace {

// Calls `wait` with a short timeout until it returns true.
Status AwaitDaemon(const Session& session, const WaitLimits& limits,
                   const std::function<bool(std::chrono::milliseconds)>& wait) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::min(limits.timeout, kForever);
  while (true) {
    // The time is read before the wait, so that one more look follows the deadline: the answer may
    // have come during check_stop, or while this process was paused.
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (wait(std::clamp(left, {}, kPollInterval))) return OkStatus();
    if (limits.check_stop) RETURN_IF_ERROR(limits.check_stop());
    RETURN_IF_ERROR(session.CheckUsable());
    if (left.count() <= 0) {
      return Error(Reason::kTimeout, "gpumemd at {} did not answer within the client's timeout",
                   session.address().ToString());
    }
  }
}

StatusOr<Packet> AwaitAnswer(const Session& session, int socket, const WaitLimits& limits) {
  while (true) {
    RETURN_IF_ERROR(AwaitDaemon(session, limits, std::bind_front(AwaitPacket, socket)));
    ASSIGN_OR_RETURN(Packet packet, ReceivePacket(socket));
    if (packet.text != ring::kDoorbell) return packet;
  }
}

StatusOr<std::unique_ptr<void, ring::Unmapper>> MapAnswer(const Packet& answer, std::size_t size) {
  RETURN_IF_ERROR(ErrorIn(answer));
  if (answer.descriptors.empty()) return Error(Reason::kUnknown, "the daemon sent no memory");
  return ring::MapShared(answer.descriptors.front().get(), size);
}

}  // namespace

StatusOr<std::unique_ptr<RingClient>> RingClient::Open(Session& session, const WaitLimits& limits) {
  ASSIGN_OR_RETURN(UniqueFd connected, ConnectToDescriptorSocket(session.address().path()));
  auto socket = std::make_unique<CloseOnForkFd>(std::move(connected));
  RETURN_IF_ERROR(
      SendPacket(socket->get(), std::string(ring::kOpenRequest) + session.LeaseMetadata()));
  ASSIGN_OR_RETURN(const Packet answer, AwaitAnswer(session, socket->get(), limits));
  ASSIGN_OR_RETURN(Mapped memory, MapAnswer(answer, sizeof(ring::Memory)));
  return std::unique_ptr<RingClient>(new RingClient(session, std::move(socket), std::move(memory)));
}

RingClient::RingClient(Session& session, std::unique_ptr<CloseOnForkFd> socket, Mapped memory)
    : session_(session),
      socket_(std::move(socket)),
      memory_(std::move(memory)),
      ring_(*static_cast<ring::Memory*>(memory_.get()), ring::Endpoint::Side::kClient,
            socket_->get()),
      staging_(nullptr, {0}) {}

StatusOr<ring::Message> RingClient::Receive(const WaitLimits& limits) {
  if (!ring_.Spin()) {
    Status waited = AwaitDaemon(session_, limits, [this](std::chrono::milliseconds timeout) {
      return ring_.Sleep(timeout) != ring::Endpoint::Wakeup::kNothing;
    });
    if (!waited.ok()) {
      abandoned_ = true;
      return waited;
    }
    hung_up_ = !ring_.HasMessage();
    if (hung_up_) return Error(Reason::kUnreachable, "the daemon closed the ring");
  }
  const ring::Message message = ring_.Receive();
  std::string_view reason;
  std::string_view text;
  if (message.kind != ring::Kind::kError || !message.Parse(reason, text)) return message;
  return MakeError(ParseReason(reason), text);
}

Status RingClient::Stage(std::uint64_t size, const WaitLimits& limits) {
  staging_ = Mapped(nullptr, {0});
  // The sequence is empty, as staging need not be ordered among the lease's calls.
  Post(ring::Kind::kStage, std::string_view(), session_.Authorization(), size);
  Wake();
  abandoned_ = true;
  const StatusOr<Packet> answer = AwaitAnswer(session_, socket_->get(), limits);
  hung_up_ = answer.status().reason() == Reason::kUnreachable;
  RETURN_IF_ERROR(answer);
  // After another failure the daemon may have staging, which only closing the ring gives back.
  if (ErrorIn(*answer).reason() == Reason::kOutOfMemory) abandoned_ = false;
  RETURN_IF_ERROR(ErrorIn(*answer));
  if (size > 0) {
    ASSIGN_OR_RETURN(staging_, MapAnswer(*answer, size));
    ::madvise(staging_.get(), size, MADV_POPULATE_WRITE);
  }
  abandoned_ = false;
  return OkStatus();
}

MutableBytes RingClient::staging() const {
  return {static_cast<std::byte*>(staging_.get()), staging_.get_deleter().size};
}

}  // namespace gpumemd::core
