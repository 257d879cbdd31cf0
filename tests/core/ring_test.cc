// Both ends of a ring in one process, where ThreadSanitizer sees them.

#include <sys/socket.h>

#include <thread>

#include "client/core/local_call.h"
#include "client/core/transfer.h"
#include "common/unix_listener.h"
#include "server/operations/buffers.h"
#include "server/transport/socket/descriptor_service.h"
#include "tests/support/actor.h"
#include "tests/support/scratch_folder.h"

namespace gpumemd::server {
namespace {

// Stands for Batch, and answers with its request, a hundred times over.
constexpr EncodedMethod kRepeat{"Batch", [](Caller&, std::string_view request, std::string& reply) {
                                  for (int i = 0; i < 100; ++i) reply += request;
                                  return absl::OkStatus();
                                }};

EngineOptions WithPinnedMemory() {
  EngineOptions options;
  options.memory.pinned_bytes = 256 * kMiB;
  return options;
}

class RingTest : public testing::Test {
 protected:
  RingTest() { session_->SetLease(actor_.lease->token().ToString(), /*may_map=*/true); }

  void Accept(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (!AwaitPacket(listener_.get(), std::chrono::milliseconds(10))) continue;
      service_.Serve(UniqueFd(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)));
    }
  }

  std::string NewBuffer(std::uint64_t size) {
    return Must(Allocate(actor_.caller, size, {})).handle;
  }

  absl::Status Move(bool is_upload, const std::string& handle, MutableBytes memory,
                    core::Monitor monitor = {}) const {
    const core::Transfer transfer{.is_upload = is_upload,
                                  .local = memory.data(),
                                  .handle = handle,
                                  .size = memory.size(),
                                  .monitor = std::move(monitor)};
    ASSIGN_OR_RETURN(const bool done, core::TransferLocally(*session_, transfer));
    return done ? absl::OkStatus() : absl::UnknownError("declined");
  }

  const ScratchFolder folder_;
  std::unique_ptr<Engine> engine_ = Must(Engine::Create(
      Must(OpenBackend({.choice = BackendChoice::kCpu, .cpu_bytes = kGiB})), WithPinnedMemory()));
  Actor actor_{*engine_};
  Dispatcher dispatcher_{*engine_, [](const CallContext&) {
                           return std::make_shared<Principal>(Principal{.tenant = "default"});
                         }};
  DescriptorService service_{dispatcher_, [](std::string_view) { return &kRepeat; }};
  const UniqueFd listener_ = Must(ListenUnix(folder_.PathOf("socket.fd"), SOCK_SEQPACKET, 0600));
  const std::jthread acceptor_{std::bind_front(&RingTest::Accept, this)};
  const std::shared_ptr<core::Session> session_ = Must(core::Session::Create(
      "unix:" + folder_.PathOf("socket"), {.timeout = std::chrono::seconds(60)}));
};

TEST_F(RingTest, ThreadsGetTheirOwnRepliesOfAnyLength) {
  std::vector<std::jthread> threads;
  for (const char letter : {'a', 'b', 'c', 'd'}) {
    threads.emplace_back([this, letter] {
      // More calls than a ring has slots, with requests and replies that a slot cannot hold.
      for (std::size_t size = 0; size < 1000; size += 7) {
        std::string response;
        EXPECT_TRUE(Must(core::CallLocally(*session_, {"Batch", std::string(size, letter)},
                                           {session_->timeout()}, response)));
        EXPECT_EQ(response, std::string(100 * size, letter));
      }
    });
  }
}

TEST_F(RingTest, ThreadsMoveStripesSideBySide) {
  std::vector<std::jthread> threads;
  for (const std::uint64_t size : {129 * kKiB, kMiB + 1, (9 * kMiB) - 1}) {
    threads.emplace_back([this, size, handle = NewBuffer(size)] {
      for (int round = 0; round < 3; ++round) {
        ByteVector data = RandomBytes(size, round);
        ByteVector found(size);
        EXPECT_OK(Move(true, handle, data));
        EXPECT_OK(Move(false, handle, found));
        EXPECT_TRUE(SameBytes(found, data));
      }
    });
  }
}

TEST_F(RingTest, AMonitorEndsATransferThatIsHeldUp) {
  ByteVector data = RandomBytes(8 * kMiB);
  const std::string handle = NewBuffer(data.size());
  ASSERT_OK(Move(true, handle, data));
  Gate gate;
  gate.Block(actor_.caller, {});
  const auto stop = [](std::uint64_t) { return Error(Reason::kBusy, "enough"); };
  const auto fail = [](std::uint64_t) -> Status { throw std::range_error("enough"); };
  EXPECT_FAILS(kBusy, "enough", Move(true, handle, data, stop));
  EXPECT_THROW(Move(false, handle, data, fail).IgnoreError(), std::range_error);
  gate.Open();

  ByteVector found(data.size());
  ASSERT_OK(Move(true, handle, data));
  ASSERT_OK(Move(false, handle, found));
  EXPECT_TRUE(SameBytes(found, data));
  EXPECT_OK(Must(actor_.caller.Find<View>(handle)).storage()->Seal());
}

TEST_F(RingTest, AMonitorThatThrowsWhileARingOpensLeavesNoneBehind) {
  const UniqueFd deaf = Must(ListenUnix(folder_.PathOf("deaf.fd"), SOCK_SEQPACKET, 0600));
  const auto session = Must(
      core::Session::Create("unix:" + folder_.PathOf("deaf"), {.timeout = session_->timeout()}));
  const auto fail = []() -> Status { throw std::range_error("enough"); };
  for (std::size_t i = 0; i <= core::RingPool::kMaxRings; ++i) {
    EXPECT_THROW(std::ignore = session->rings().Take({std::chrono::milliseconds(0), fail}),
                 std::range_error);
  }
}

TEST(SpinnerTest, SpinsSeldomWhileThatFailsAndAgainOnceItPays) {
  Spinner spinner;
  // How many of so many waits looked more than once.
  const auto spins = [&spinner](int waits, bool would_succeed) {
    int count = 0;
    for (int i = 0; i < waits; ++i) {
      int looks = 0;
      spinner.Spin([&] { return ++looks > 1 && would_succeed; });
      count += looks > 1 ? 1 : 0;
    }
    return count;
  };
  EXPECT_LE(spins(1000, false), 25);
  EXPECT_GE(spins(1000, true), 950);
}

}  // namespace
}  // namespace gpumemd::server
