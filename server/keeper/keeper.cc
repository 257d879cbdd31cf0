#include "server/keeper/keeper.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "common/process.h"
#include "common/status.h"
#include "server/keeper/protocol.h"

namespace gpumemd::keeper {
namespace {

constexpr std::size_t kMaxCallers = 8;

template <typename... Args>
void Log(fmt::format_string<Args...> format, Args&&... args) {
  const std::string line = fmt::format(format, std::forward<Args>(args)...) + "\n";
  std::ignore = std::fputs(line.c_str(), stderr);
}

std::size_t DescriptorCapacity() {
  // Its standard streams and sockets, and a few callers.
  constexpr std::size_t kOwn = 12;
  return std::max(OpenFileLimit(), kOwn) - kOwn;
}

}  // namespace

Keeper::Keeper(int listener, int stop, std::optional<Rendezvous> rendezvous)
    : listener_(listener),
      stop_(stop),
      rendezvous_(std::move(rendezvous)),
      store_(DescriptorCapacity()) {}

void Keeper::Run() {
  constexpr int kOrphanCheckMs = 50;
  while (!ShouldExit()) {
    if (!spare_) spare_ = DuplicateFd(listener_);
    std::vector<pollfd> watched = {{stop_, POLLIN}, {daemon_.get(), POLLIN}, {listener_, POLLIN}};
    for (const UniqueFd& caller : callers_) watched.push_back({caller.get(), POLLIN});
    const int timeout = rendezvous_ && !daemon_ ? kOrphanCheckMs : -1;
    if (::poll(watched.data(), watched.size(), timeout) <= 0) continue;
    if (watched[0].revents != 0) break;

    // One thing at a time, and the daemon first: all requests of one that has died are served, and
    // its end is noticed, before its successor is greeted.
    const auto ready = std::find_if(watched.begin() + 3, watched.end(),
                                    [](const pollfd& caller) { return caller.revents != 0; });
    if (watched[1].revents != 0) {
      ServeDaemon();
    } else if (ready != watched.end()) {
      const auto position = callers_.begin() + (ready - watched.begin() - 3);
      UniqueFd caller = std::move(*position);
      callers_.erase(position);
      if (const auto hello = ReceivePacket(caller.get()); hello.ok()) {
        Greet(std::move(caller), *hello);
      }
    } else {
      Accept();
    }
  }
  Log("stopping, and letting go of {} bundle(s)", store_.CountBundles());
}

bool Keeper::ShouldExit() const {
  if (!rendezvous_ || daemon_) return false;
  return store_.IsEmpty() || rendezvous_->FolderIsGone() ||
         std::chrono::steady_clock::now() - orphaned_ >= std::chrono::minutes(10);
}

void Keeper::ServeDaemon() {
  absl::StatusOr<Packet> request = ReceivePacket(daemon_.get());
  if (ReasonOf(request.status()) != Reason::kUnreachable) {
    const RecordStore::Reply reply = store_.Handle(std::move(request));
    // A daemon that does not take its reply is disconnected. The requests that it has sent are
    // still served, as it has acknowledged those changes to its clients.
    if (!SendPacket(daemon_.get(), reply.text, reply.descriptors).ok()) {
      ::shutdown(daemon_.get(), SHUT_RDWR);
    }
    return;
  }
  orphaned_ = std::chrono::steady_clock::now();
  daemon_ = {};
  store_.DropUncommitted();
  Log("the daemon has gone; keeping {} bundle(s)", store_.CountBundles());
}

void Keeper::Accept() {
  if (callers_.size() == kMaxCallers) callers_.pop_front();
  const auto accept = [this] {
    return UniqueFd(::accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  };
  UniqueFd caller = accept();
  if (!caller && errno == EMFILE) {
    callers_.clear();
    spare_ = {};
    caller = accept();
  }
  if (caller) callers_.push_back(std::move(caller));
}

void Keeper::Greet(UniqueFd caller, const Packet& hello) {
  absl::Status status = ExpectOwnUser(caller.get(), "the daemon");
  if (status.ok() && hello.text != kHello) {
    status = Error(Reason::kUnsupported, "this keeper expects {}, not {}", Quote(kHello),
                   Quote(hello.text));
  }
  if (status.ok() && rendezvous_) status = rendezvous_->ExpectDaemon(hello);
  if (status.ok() && daemon_) status = Error(Reason::kBusy, "another daemon is attached");
  if (SendPacket(caller.get(), status.ok() ? "ok" : ErrorPacket(FromAbseil(status))).ok() &&
      status.ok()) {
    daemon_ = std::move(caller);
    Log("a daemon has attached; keeping {} bundle(s)", store_.CountBundles());
  }
}

}  // namespace gpumemd::keeper
