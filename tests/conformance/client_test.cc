// The client when things go wrong: broken connections, a paused or restarted daemon, a fork.

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <atomic>

#include "common/address.h"
#include "tests/conformance/fixture.h"

namespace gpumemd {
namespace {

using namespace std::chrono_literals;

// Forwards loopback connections to a daemon, and breaks them on demand.
class Proxy {
 public:
  explicit Proxy(const std::string& target) : target_port_(Must(Address::Parse(target)).port()) {
    sockaddr_in address = Loopback(0);
    socklen_t size = sizeof address;
    EXPECT_EQ(::bind(listener_.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
    ::listen(listener_.get(), SOMAXCONN);
    ::getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&address), &size);
    address_ = fmt::format("127.0.0.1:{}", ntohs(address.sin_port));
    acceptor_ = std::jthread([this](const std::stop_token& stop) { Accept(stop); });
  }

  const std::string& address() const { return address_; }
  // Closes the connection that would take the total from the daemon (or to it) past `bytes` more.
  void CutAfter(std::int64_t bytes, bool from_daemon) { budget_.at(from_daemon ? 1 : 0) = bytes; }
  int cuts() const { return cuts_; }

 private:
  static sockaddr_in Loopback(std::uint16_t port) {
    return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  }

  void Accept(const std::stop_token& stop) {
    std::vector<std::jthread> forwarders;
    for (pollfd wait{listener_.get(), POLLIN}; !stop.stop_requested();) {
      if (::poll(&wait, 1, 10) <= 0) continue;
      const auto client = std::make_shared<UniqueFd>(::accept(listener_.get(), nullptr, nullptr));
      const auto daemon = std::make_shared<UniqueFd>(::socket(AF_INET, SOCK_STREAM, 0));
      const sockaddr_in target = Loopback(target_port_);
      if (::connect(daemon->get(), reinterpret_cast<const sockaddr*>(&target), sizeof target) != 0)
        continue;
      forwarders.emplace_back(
          [=, this](std::stop_token end) { Forward(*client, *daemon, budget_[0], end); });
      forwarders.emplace_back(
          [=, this](std::stop_token end) { Forward(*daemon, *client, budget_[1], end); });
    }
  }

  void Forward(const UniqueFd& from, const UniqueFd& to, std::atomic<std::int64_t>& budget,
               const std::stop_token& stop) {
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
      if (::send(to.get(), buffer.data(), size, MSG_NOSIGNAL) != size) break;
    }
    close();
  }

  const std::uint16_t target_port_;
  const UniqueFd listener_{::socket(AF_INET, SOCK_STREAM, 0)};
  std::string address_;
  std::array<std::atomic<std::int64_t>, 2> budget_ = {-1, -1};
  std::atomic<int> cuts_ = 0;
  std::jthread acceptor_;
};

using ClientTest = ConformanceTest;

TEST_F(ClientTest, ACallWhoseReplyIsLostTakesEffectOnce) {
  Proxy proxy(daemon().tcp_address());
  const Client remote = Must(Client::Connect(proxy.address()));
  Batch batch;
  for (int i = 0; i < 100; ++i) batch.Allocate(10);
  proxy.CutAfter(2000, /*from_daemon=*/true);
  const BatchResult result = remote.Run(batch);
  ASSERT_OK(result.status());
  EXPECT_EQ(proxy.cuts(), 1);
  EXPECT_EQ(usage().handles, 100);
}

TEST_F(ClientTest, TransfersSurviveACutConnection) {
  Proxy proxy(daemon().tcp_address());
  const Client remote = Must(Client::Connect(proxy.address()));
  const ByteVector data = RandomBytes(32 * kMiB);
  proxy.CutAfter(10 * kMiB, /*from_daemon=*/false);
  proxy.CutAfter(10 * kMiB, /*from_daemon=*/true);
  EXPECT_TRUE(Holds(Must(remote.Upload(data)), data));
  EXPECT_EQ(proxy.cuts(), 2);
}

TEST_F(ClientTest, AnIdleClientOutlastsItsTtl) {
  const Buffer local = Must(Connect({.ttl = 200ms}).Allocate(1));
  const Buffer remote = Must(ConnectTcp({.ttl = 1000ms}).Allocate(1));
  EXPECT_FALSE(Eventually([&] { return usage().handles < 2; }, 2500ms));
}

TEST_F(ClientTest, AVanishedRemoteClientLosesItsMemory) {
  auto proxy = std::make_unique<Proxy>(daemon().tcp_address());
  const Client remote =
      Must(Client::Connect(proxy->address(), {.reconnect_timeout = 100ms, .ttl = 500ms}));
  const Buffer buffer = Must(remote.Allocate(kMiB));
  proxy.reset();
  EXPECT_TRUE(Eventually([&] { return usage().used_bytes == 0; }, 2000ms));
  EXPECT_FAILS(kUnreachable, "cannot reach gpumemd at 127.0.0.1", buffer.Memset(0));
}

TEST_F(ClientTest, CallsToAPausedDaemonTimeOutAndTheClientRecovers) {
  const ByteVector data = RandomBytes(4 * kMiB);
  for (const bool shared_memory : {true, false}) {
    const Client impatient = Connect({.timeout = 1000ms, .shared_memory = shared_memory});
    const Buffer buffer = Must(impatient.Upload(data));
    ::kill(daemon().pid(), SIGSTOP);
    siginfo_t stopped;
    ::waitid(P_PID, daemon().pid(), &stopped, WSTOPPED);
    EXPECT_FAILS(kTimeout, "", buffer.Upload(Filled(data.size(), 1)));
    EXPECT_FAILS(kTimeout, "did not answer", buffer.Memset(2));
    ::kill(daemon().pid(), SIGCONT);
    // The abandoned calls, wherever they are, cannot land after this one.
    ASSERT_OK(buffer.Upload(data));
    EXPECT_TRUE(Holds(buffer, data));
  }
}

TEST_F(ClientTest, ARestartIsRecognised) {
  const Client remote = ConnectTcp();
  const Buffer buffer = Must(remote.Allocate(8));
  ExpectExitStatus(128 + SIGKILL);
  daemon().Stop(SIGKILL);
  EXPECT_FAILS(kUnreachable, "stale", client().Allocate(8));
  const auto next = Must(TestDaemon::Start({.arguments = {"--listen=" + daemon().tcp_address()}}));
  EXPECT_FAILS(kOtherDaemon, "restarted", buffer.Download());
}

TEST_F(ClientTest, AForkedChildFailsAtOnceAndSparesItsParentsMemory) {
  std::optional<Buffer> buffer = Must(client().Upload(Filled(8, 1), {"cpu"}));
  std::optional<Mapping> mapping = Must(buffer->Map());
  const pid_t child = ::fork();
  if (child == 0) {
    const bool refused = ReasonOf(buffer->Memset(2)) == Reason::kForked;
    buffer.reset();
    mapping.reset();
    ::_exit(refused ? 0 : 1);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(Holds(*buffer, Filled(8, 1)));
  buffer.reset();
  EXPECT_EQ(usage().used_bytes, 8);
}

TEST_F(ClientTest, AForkedChildKeepsNoConnectionToTheDaemon) {
  const Buffer buffer = Allocate(8, {"cpu"});
  const Mapping mapping = Must(buffer.Map());
  const auto connections = [daemon = daemon().pid()] {
    int count = 0;
    for (int descriptor = 0; descriptor < 1024; ++descriptor) {
      ucred peer{};
      socklen_t size = sizeof peer;
      ::getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size);
      count += peer.pid == daemon ? 1 : 0;
    }
    return count;
  };
  ASSERT_GE(connections(), 2);
  const pid_t child = ::fork();
  if (child == 0) ::_exit(connections());
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace gpumemd
