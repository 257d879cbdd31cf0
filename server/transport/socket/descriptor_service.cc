#include "server/transport/socket/descriptor_service.h"

#include <fcntl.h>
#include <sys/socket.h>

#include "common/base/descriptor_socket.h"
#include "server/log/log.h"
#include "server/transport/socket/mapping_requests.h"

namespace gpumemd::server {
namespace {

constexpr std::chrono::seconds kTimeToProve(20);
// Beyond this many unproven connections, a new one is served only while it shows valid tickets.
constexpr std::uint64_t kMaxUnproven = 64;

class DescriptorConnection {
 public:
  DescriptorConnection(const Dispatcher& dispatcher, MethodFinder find_method, UniqueFd socket)
      : dispatcher_(dispatcher),
        engine_(dispatcher.engine()),
        find_method_(find_method),
        socket_(std::move(socket)),
        mappings_(engine_, socket_.get()) {}

  void Serve(BoundedCounter& unproven) {
    ServeRequests(unproven);
    if (ring_) ring_->Serve();
  }

 private:
  // Until the connection ends or becomes a ring.
  void ServeRequests(BoundedCounter& unproven) {
    ::fcntl(socket_.get(), F_SETFL, 0);  // Blocking.
    const std::stop_callback on_close(engine_.leases().closed(),
                                      [this] { ::shutdown(socket_.get(), SHUT_RDWR); });
    if (!AwaitProof(unproven)) return;
    SetTimeout({});
    while (!ring_ && ServeRequest()) {
    }
  }

  bool proven() const { return mappings_.proven() || ring_; }

  // Serves requests until one shows a ticket or a lease. False if the connection should end
  // instead.
  bool AwaitProof(BoundedCounter& unproven) {
    const auto deadline = std::chrono::steady_clock::now() + kTimeToProve;
    const bool counted = unproven.Add(kMaxUnproven);
    // Enough for "locks" and then "map".
    int spare_requests = 2;
    while (!proven() && (counted || spare_requests-- > 0)) {
      const auto left =
          std::chrono::ceil<std::chrono::seconds>(deadline - std::chrono::steady_clock::now());
      if (left.count() <= 0) break;
      SetTimeout(left);
      shown_ = false;
      if (!ServeRequest() || (!counted && !shown_)) break;
    }
    if (counted) unproven.Remove();
    return proven();
  }

  // Zero means none.
  void SetTimeout(std::chrono::seconds timeout) const {
    const timeval value{.tv_sec = timeout.count()};
    for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
      ::setsockopt(socket_.get(), SOL_SOCKET, option, &value, sizeof value);
    }
  }

  // False once the connection has ended.
  bool ServeRequest() {
    const absl::StatusOr<Packet> request = ReceivePacket(socket_.get());
    if (!request.ok()) return false;
    if (const absl::Status status = Handle(request->text); !status.ok()) {
      SendPacket(socket_.get(), ErrorPacket(FromAbseil(status))).IgnoreError();
    }
    return true;
  }

  absl::Status Handle(const std::string& request) {
    const std::string_view command = std::string_view(request).substr(0, request.find('\n'));
    if (command == ring::kOpenRequest) {
      ASSIGN_OR_RETURN(ring_,
                       RingConnection::Open(dispatcher_, find_method_, socket_.get(), request));
      return absl::OkStatus();
    }
    const auto [verb, argument] = SplitWord(command);
    const std::string ticket(argument);
    if (verb == "map") return mappings_.Map(ticket);
    if (verb == "release") return mappings_.Release(ticket);
    if (verb == "locks") {
      shown_ = engine_.leases().FindTicket(ticket).ok();
      return mappings_.SendLocks(ticket);
    }
    return Error(Reason::kInvalidArgument,
                 R"(the request is not "locks", "map", "release" or "{}")", ring::kOpenRequest);
  }

  const Dispatcher& dispatcher_;
  Engine& engine_;
  const MethodFinder find_method_;
  const UniqueFd socket_;
  MappingRequests mappings_;
  std::unique_ptr<RingConnection> ring_;
  bool shown_ = false;  // The last request had a valid ticket.
};

}  // namespace

void DescriptorService::Serve(UniqueFd socket) {
  auto connection =
      std::make_shared<DescriptorConnection>(dispatcher_, find_method_, std::move(socket));
  const absl::Status started = dispatcher_.engine().executor().Run(
      [this, &served = *connection, loan = connections_.Lend(connection)] {
        served.Serve(unproven_);
      });
  if (!started.ok()) Log(Level::kWarning, "a connection is held up: {}", MessageOf(started));
}

}  // namespace gpumemd::server
