#include "server/transport/ring/ring_connection.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include "common/base/descriptor_socket.h"
#include "common/base/metadata.h"

namespace gpumemd::server {
namespace {

using ring::Kind;

// The longest text in one message, which leaves room for the fields' sizes and an error's reason.
constexpr std::size_t kLongestText = ring::kMaxBodyBytes - 256;

absl::Status Malformed() {
  return Error(Reason::kInvalidArgument, "the ring's message is malformed, or out of turn");
}

// The value of `key` among the lines "KEY: VALUE" that follow a packet's first. Empty if none.
std::string_view ValueIn(std::string_view packet, std::string_view key) {
  for (const std::string_view line : Split(packet, '\n')) {
    const auto [name, value] = SplitWord(line);
    if (name.ends_with(':') && name.substr(0, name.size() - 1) == key) return value;
  }
  return {};
}

absl::Status CountRing(Lease& lease, const Limits& limits) {
  // Each ring has a thread. The client libraries open at most half this many.
  constexpr std::uint64_t kPerLease = 64;
  if (!lease.rings().Add(kPerLease)) return LimitReached("lease", kPerLease, "rings");
  if (lease.tenant().rings.Add(limits.calls_in_flight)) return absl::OkStatus();
  lease.rings().Remove();
  return LimitReached("tenant", limits.calls_in_flight, "rings");
}

}  // namespace

// A call's metadata, which the dispatcher reads before the call's body runs.
class RingConnection::Context final : public CallContext {
 public:
  Context(int socket, std::string_view lease) : socket_(socket), lease_(lease) {}

  std::optional<std::string_view> Metadata(std::string_view key) const override {
    std::string_view value;
    if (key == kLeaseKey) value = lease_;
    if (key == kSequenceKey) value = sequence;
    if (key == kAuthorizationKey) value = authorization;
    return value.empty() ? std::nullopt : std::optional(value);
  }
  std::string Peer() const override { return "unix"; }
  bool IsCancelled() const override {
    pollfd hangup{.fd = socket_, .events = POLLRDHUP};
    return ::poll(&hangup, 1, 0) == 1;
  }
  // Shuts down only the reading side, so that the call can still send its error.
  void Cancel() override { ::shutdown(socket_, SHUT_RD); }

  std::string_view sequence;
  std::string_view authorization;

 private:
  const int socket_;
  const std::string_view lease_;
};

absl::StatusOr<std::unique_ptr<RingConnection>> RingConnection::Open(const Dispatcher& dispatcher,
                                                                     MethodFinder find_method,
                                                                     int socket,
                                                                     std::string_view request) {
  Context context(socket, ValueIn(request, kLeaseKey));
  context.authorization = ValueIn(request, kAuthorizationKey);
  std::unique_ptr<RingConnection> connection;
  UniqueFd file;
  RETURN_IF_ERROR(dispatcher.Admit(
      {"OpenRing", Role::kReadOnly}, context, [&](const AuthenticatedCall& call) -> absl::Status {
        ASSIGN_OR_RETURN(auto lease, call.FindLease());
        ASSIGN_OR_RETURN(file, ring::CreateMemory());
        ASSIGN_OR_RETURN(auto memory, ring::MapShared(file.get(), sizeof(ring::Memory)));
        RETURN_IF_ERROR(CountRing(*lease, dispatcher.engine().limits()));
        connection.reset(new RingConnection(dispatcher, find_method, socket, std::move(lease),
                                            std::move(memory)));
        return absl::OkStatus();
      }));
  RETURN_IF_ERROR(SendPacket(socket, "ok", {&file, 1}));
  return connection;
}

RingConnection::RingConnection(const Dispatcher& dispatcher, MethodFinder find_method, int socket,
                               std::shared_ptr<Lease> lease,
                               std::unique_ptr<void, ring::Unmapper> memory)
    : dispatcher_(dispatcher),
      find_method_(find_method),
      socket_(socket),
      lease_(std::move(lease)),
      lease_token_(lease_->token().ToString()),
      memory_(std::move(memory)),
      ring_(*static_cast<ring::Memory*>(memory_.get()), ring::Endpoint::Side::kDaemon, socket) {}

RingConnection::~RingConnection() {
  lease_->tenant().rings.Remove();
  lease_->rings().Remove();
}

void RingConnection::Serve() {
  // A client that always has a message ready never makes this thread sleep on the socket, so the
  // socket is checked for a hangup now and then.
  constexpr std::uint64_t kMessagesPerLook = 256;
  ::fcntl(socket_, F_SETFL, O_NONBLOCK);
  Context connection(socket_, {});
  const std::stop_callback on_close(dispatcher_.engine().leases().closed(),
                                    [&connection] { connection.Cancel(); });
  for (std::uint64_t count = 1; ring_.Spin() || SleepUntilMessage(); ++count) {
    if (const absl::Status status = ServeMessage(ring_.Receive()); !status.ok()) {
      ring_.Post(Kind::kError, ReasonName(ReasonOf(status)),
                 MessageOf(status).substr(0, kLongestText));
    }
    // Waking comes last, as it is a system call. A client that spins has seen its reply already.
    ring_.Wake();
    if (count % kMessagesPerLook == 0 && connection.IsCancelled()) return;
  }
}

bool RingConnection::SleepUntilMessage() {
  auto wakeup = ring::Endpoint::Wakeup::kNothing;
  while (wakeup == ring::Endpoint::Wakeup::kNothing) wakeup = ring_.Sleep(std::nullopt);
  return wakeup == ring::Endpoint::Wakeup::kMessage;
}

absl::Status RingConnection::ServeMessage(const ring::Message& message) {
  switch (message.kind) {
    case Kind::kCall:
      return ServeCall(message);
    case Kind::kStage:
      return ServeStage(message);
    case Kind::kUpload:
    case Kind::kDownload:
      return ServeTransfer(message);
    default:
      return Malformed();
  }
}

absl::Status RingConnection::ServeCall(const ring::Message& message) {
  Context context(socket_, lease_token_);
  std::string_view name;
  std::string_view request;
  if (!message.Parse(context.sequence, context.authorization, name, request)) return Malformed();
  const EncodedMethod* method = find_method_(name);
  if (method == nullptr) return Error(Reason::kUnsupported, "a ring has no call {}", Quote(name));
  std::string response;
  return dispatcher_.WithLease({method->name, Role::kReadOnly}, context, [&](Call& call) {
    call.EndWithConnection();
    RETURN_IF_ERROR(method->serve(call.caller(), request, response));
    if (response.size() <= kLongestText) {
      ring_.Post(Kind::kReply, response);
      return absl::OkStatus();
    }
    // The call counts as in flight until its whole response is sent, but later calls need not wait.
    call.LeaveSequence();
    absl::Status posted;
    call.Exchange([&] { return (posted = PostParts(response)).ok(); });
    return posted;
  });
}

absl::Status RingConnection::PostParts(std::string_view response) {
  for (; response.size() > kLongestText; response.remove_prefix(kLongestText)) {
    ring_.Post(Kind::kPart, response.substr(0, kLongestText));
    ring_.Wake();
    if (!ring_.Spin() && !SleepUntilMessage()) {
      return Error(Reason::kCancelled, "the ring was closed during a reply");
    }
    if (ring_.Receive().kind != Kind::kNext) return Malformed();
  }
  ring_.Post(Kind::kReply, response);
  return absl::OkStatus();
}

absl::Status RingConnection::ServeStage(const ring::Message& message) {
  Context context(socket_, lease_token_);
  std::uint64_t size = 0;
  if (!message.Parse(context.sequence, context.authorization, size)) return Malformed();
  UniqueFd file;
  const absl::Status status =
      dispatcher_.WithLease({"Stage", Role::kReadOnly}, context, [&](Call& call) -> absl::Status {
        call.EndWithConnection();
        ASSIGN_OR_RETURN(file, ReplaceStaging(call, size));
        return absl::OkStatus();
      });
  return SendPacket(socket_, status.ok() ? "ok" : ErrorPacket(FromAbseil(status)),
                    {&file, file ? 1U : 0U});
}

absl::StatusOr<UniqueFd> RingConnection::ReplaceStaging(Call& call, std::uint64_t size) {
  staging_export_ = nullptr;
  staging_.reset();
  if (size == 0) return UniqueFd();
  RETURN_IF_ERROR(call.authenticated().ExpectMayMap());
  if (size % kBlockBytes != 0 || size > ring::kMaxStagingBytes) {
    return Error(Reason::kInvalidArgument, "a ring's staging is a multiple of {} up to {}, not {}",
                 kBlockBytes, ring::kMaxStagingBytes, size);
  }
  Caller& caller = call.caller();
  ASSIGN_OR_RETURN(View staging, caller.NewStorage(size, "", {.pinned = true, .staging = true}));
  RETURN_IF_ERROR(Await(staging.storage()->zeroed(), caller.interrupt()));
  ASSIGN_OR_RETURN(Ticket exported, Export::Create({&staging, 1}, lease_->holder(),
                                                   {.writable = true, .budget = lease_->budget()}));
  exported->MarkMapped();
  ASSIGN_OR_RETURN(UniqueFd file, exported->OpenBlock(0));
  staging_ = std::move(staging);
  staging_export_ = std::move(exported);
  return file;
}

absl::Status RingConnection::ServeTransfer(const ring::Message& message) {
  Context context(socket_, lease_token_);
  Extent extent{.size = 0};
  std::string_view stream;
  std::string_view pinned_handle;
  if (!message.Parse(context.sequence, context.authorization, extent.handle, extent.offset,
                     *extent.size, stream, pinned_handle) ||
      (pinned_handle.empty() && !staging_)) {
    return Malformed();
  }
  using enum StripedCopy::Direction;
  const StripedCopy::Direction direction = message.kind == Kind::kUpload ? kUpload : kDownload;
  const Dispatcher::Method method{direction == kUpload ? "Upload" : "Download", Role::kReadOnly};
  return dispatcher_.WithLease(method, context, [&](Call& call) -> absl::Status {
    call.EndWithConnection();
    Caller& caller = call.caller();
    ASSIGN_OR_RETURN(View pinned,
                     pinned_handle.empty() ? *staging_ : caller.Find<View>(pinned_handle));
    ASSIGN_OR_RETURN(StripedCopy copy,
                     StripedCopy::Begin(caller, direction, extent, stream, std::move(pinned)));
    return CopyStripes(call, copy);
  });
}

absl::Status RingConnection::CopyStripes(Call& call, StripedCopy& copy) {
  const auto can_submit = [&] {
    return copy.expects_more() && copy.unfinished() < ring::kSlots && ring_.HasMessage();
  };
  while (copy.expects_more() || copy.unfinished() > 0) {
    if (copy.unfinished() > 0 && !can_submit()) {
      ASSIGN_OR_RETURN(const bool finished, copy.FinishOldest(can_submit));
      if (finished) ring_.Post(Kind::kReply, std::string_view());
      if (copy.expects_more() || copy.unfinished() > 0) ring_.Wake();
      continue;
    }
    if (!ring_.Spin() && !call.Exchange([this] { return SleepUntilMessage(); })) {
      return call.StreamError();
    }
    RETURN_IF_ERROR(call.Superseded());
    const ring::Message message = ring_.Receive();
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
    std::uint64_t pinned_offset = 0;
    if (message.kind != Kind::kStripe || !message.Parse(offset, size, pinned_offset)) {
      return Malformed();
    }
    RETURN_IF_ERROR(copy.Submit(offset, size, pinned_offset));
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::server
