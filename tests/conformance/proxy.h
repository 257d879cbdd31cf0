#pragma once

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <string>
#include <thread>

#include "common/base/address.h"
#include "common/base/sleep.h"
#include "common/unix_listener.h"
#include "tests/support/testing.h"

namespace gpumemd {

// Forwards loopback connections to a daemon, and breaks them on demand.
class Proxy {
 public:
  // Listens on a Unix socket if it is given a path.
  explicit Proxy(const std::string& target, const std::string& path = {})
      : target_port_(Must(Address::Parse(target)).port()) {
    if (path.empty()) {
      ListenOnLoopback();
    } else {
      listener_ = Must(ListenUnix(path, SOCK_STREAM, 0600));
      address_ = "unix:" + path;
    }
    acceptor_ = std::jthread([this](const std::stop_token& stop) { Accept(stop); });
  }

  const std::string& address() const { return address_; }
  // Closes the connection that would take the total from the daemon (or to it) past `bytes` more.
  void CutAfter(std::int64_t bytes, bool from_daemon) { budget_.at(from_daemon ? 1 : 0) = bytes; }
  // While set, new connections are closed at once.
  void Refuse(bool refuse) { refusing_ = refuse; }
  // While set, what the daemon sends is delayed.
  void HoldReplies(bool hold) { holding_ = hold; }
  int cuts() const { return cuts_; }
  int refusals() const { return refusals_; }

 private:
  static sockaddr_in Loopback(std::uint16_t port) {
    return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  }

  void ListenOnLoopback() {
    listener_ = UniqueFd(::socket(AF_INET, SOCK_STREAM, 0));
    sockaddr_in address = Loopback(0);
    socklen_t size = sizeof address;
    EXPECT_EQ(::bind(listener_.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
    ::listen(listener_.get(), SOMAXCONN);
    ::getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&address), &size);
    address_ = fmt::format("127.0.0.1:{}", ntohs(address.sin_port));
  }

  void Accept(const std::stop_token& stop) {
    std::vector<std::jthread> forwarders;
    for (pollfd wait{listener_.get(), POLLIN}; !stop.stop_requested();) {
      if (::poll(&wait, 1, 10) <= 0) continue;
      const auto client = std::make_shared<UniqueFd>(::accept(listener_.get(), nullptr, nullptr));
      if (refusing_) {
        ++refusals_;
        continue;
      }
      const auto daemon = std::make_shared<UniqueFd>(::socket(AF_INET, SOCK_STREAM, 0));
      const sockaddr_in target = Loopback(target_port_);
      if (::connect(daemon->get(), reinterpret_cast<const sockaddr*>(&target), sizeof target) !=
          0) {
        continue;
      }
      forwarders.emplace_back([=, this](const std::stop_token& end) {
        Forward(*client, *daemon, /*from_daemon=*/false, end);
      });
      forwarders.emplace_back([=, this](const std::stop_token& end) {
        Forward(*daemon, *client, /*from_daemon=*/true, end);
      });
    }
  }

  void Forward(const UniqueFd& from, const UniqueFd& to, bool from_daemon,
               const std::stop_token& stop) {
    std::atomic<std::int64_t>& budget = budget_.at(from_daemon ? 1 : 0);
    const auto close = [&] {
      ::shutdown(from.get(), SHUT_RDWR);
      ::shutdown(to.get(), SHUT_RDWR);
    };
    const std::stop_callback on_stop(stop, close);
    std::vector<char> buffer(64 * kKiB);
    for (ssize_t size = 0; (size = ::read(from.get(), buffer.data(), buffer.size())) > 0;) {
      if (const std::int64_t left = budget.fetch_sub(size); left >= 0 && left < size) {
        ++cuts_;
        break;
      }
      while (from_daemon && holding_ && SleepUnlessStopped(std::chrono::milliseconds(1), stop)) {
      }
      if (::send(to.get(), buffer.data(), size, MSG_NOSIGNAL) != size) break;
    }
    close();
  }

  const std::uint16_t target_port_;
  UniqueFd listener_;
  std::string address_;
  std::array<std::atomic<std::int64_t>, 2> budget_ = {-1, -1};
  std::atomic<int> cuts_ = 0;
  std::atomic<int> refusals_ = 0;
  std::atomic<bool> refusing_ = false;
  std::atomic<bool> holding_ = false;
  std::jthread acceptor_;
};

}  // namespace gpumemd
