// The dispatcher, under a transport that is only function calls.

#include "server/dispatch/dispatcher.h"

#include <atomic>

#include "common/base/metadata.h"
#include "tests/support/actor.h"

namespace gpumemd::server {
namespace {

struct DirectCall final : CallContext {
  std::optional<std::string_view> Metadata(std::string_view key) const override {
    const auto found = metadata.find(std::string(key));
    return found == metadata.end() ? std::nullopt : std::optional<std::string_view>(found->second);
  }
  std::string Peer() const override { return "unix"; }
  bool IsCancelled() const override { return cancelled; }

  std::map<std::string, std::string> metadata;
  std::atomic<bool> cancelled = false;
};

class DispatcherTest : public testing::Test {
 protected:
  DispatcherTest() { call_.metadata[kLeaseKey] = actor_.lease->token().ToString(); }

  // The reply is how often a body has run.
  absl::StatusOr<std::string> Count() {
    std::string reply;
    const auto save = [&] { return reply; };
    const auto restore = [&](const std::string& kept) { return !(reply = kept).empty(); };
    RETURN_IF_ERROR(
        dispatcher_.Unary({"Count", Role::kReadWrite}, call_, {save, restore}, [&](Call&) {
          reply = std::to_string(++runs_);
          return absl::OkStatus();
        }));
    return reply;
  }

  std::unique_ptr<Engine> engine_ = Must(
      Engine::Create(Must(OpenBackend({.choice = BackendChoice::kCpu, .cpu_bytes = kGiB})), {}));
  Actor actor_{*engine_};
  Principal principal_;
  std::vector<absl::StatusCode> observed_;
  Dispatcher dispatcher_{
      *engine_, [this](const CallContext&) { return std::make_shared<Principal>(principal_); },
      [this](auto, const absl::Status& status, auto) { observed_.push_back(status.code()); }};
  DirectCall call_;
  int runs_ = 0;
};

TEST_F(DispatcherTest, ACallNeedsItsRoleAndIsObservedEitherWay) {
  EXPECT_OK(Count());
  principal_.role = Role::kReadOnly;
  EXPECT_EQ(ReasonOf(Count().status()), Reason::kPermissionDenied);
  EXPECT_EQ(runs_, 1);
  EXPECT_EQ(observed_, (std::vector{absl::StatusCode::kOk, absl::StatusCode::kPermissionDenied}));
}

TEST_F(DispatcherTest, ARepetitionGetsTheOriginalsReply) {
  call_.metadata[kSequenceKey] = "1";
  EXPECT_EQ(Must(Count()), "1");
  EXPECT_EQ(Must(Count()), "1");
  call_.metadata[kSequenceKey] = "2";
  EXPECT_EQ(Must(Count()), "2");
}

TEST_F(DispatcherTest, TheTransportsCancellationInterruptsACall) {
  EXPECT_OK(dispatcher_.WithLease({"Wait", Role::kReadOnly}, call_, [&](Call& call) {
    EXPECT_OK(call.caller().interrupt()());
    call_.cancelled = true;
    EXPECT_EQ(ReasonOf(call.caller().interrupt()()), Reason::kCancelled);
    return absl::OkStatus();
  }));
}

}  // namespace
}  // namespace gpumemd::server
