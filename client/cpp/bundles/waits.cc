// Waiting for a name: for another version, or for the claim to build it.

#include <algorithm>
#include <variant>

#include "client/cpp/objects/reference.h"
#include "common/base/sleep.h"
#include "common/wire/messages.h"

namespace gpumemd {
namespace {

using internal::Connection;
using internal::PrivateAccess;
using internal::Reference;
using std::chrono::milliseconds;

// Each poll that ends shows that the daemon still answers.
constexpr milliseconds kLongestPoll = std::chrono::seconds(10);

// Asks the daemon once, and lets it wait for the given time. Nothing means to ask again.
template <typename T>
using Poll = absl::FunctionRef<absl::StatusOr<std::optional<T>>(milliseconds)>;

// So that waiting threads leave room for other calls, only so many wait in the daemon. The others
// wait here, and ask now and then.
template <typename T>
absl::StatusOr<std::optional<T>> PollOnce(Connection& connection, milliseconds wait,
                                          const std::stop_token& stop, Poll<T> poll) {
  const std::uint64_t most = std::min<std::uint64_t>(core::SequenceNumbers::kMaxInFlight / 2,
                                                     connection.info().limits.calls_in_flight / 16);
  const bool in_daemon = connection.long_polls()++ < most;
  if (!in_daemon) --connection.long_polls();
  auto result = poll(in_daemon ? wait : milliseconds::zero());
  if (in_daemon) {
    --connection.long_polls();
  } else if (result.ok() && !result->has_value()) {
    SleepUnlessStopped(std::min(wait, milliseconds(250)), stop);
  }
  return result;
}

// Calls `poll` until it has a result or the options end the wait.
template <typename T>
absl::StatusOr<T> Await(const std::shared_ptr<Connection>& connection, std::string_view what,
                        const WaitOptions& options, Poll<T> poll) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  const milliseconds timeout =
      std::max(options.timeout.value_or(milliseconds::max()), milliseconds::zero());
  const auto left = [&] {
    return timeout - std::chrono::floor<milliseconds>(Clock::now() - start);
  };
  while (!options.stop.stop_requested()) {
    auto result = PollOnce<T>(*connection, std::clamp(left(), milliseconds::zero(), kLongestPoll),
                              options.stop, poll);
    if (result.ok() && result->has_value()) return **std::move(result);
    if (options.stop.stop_requested()) break;
    if (!result.ok()) {
      absl::Status recovery = Recover(connection, result.status(), left(), options.stop);
      if (!recovery.ok() && !options.stop.stop_requested()) return recovery;
      continue;
    }
    if (left() <= milliseconds::zero()) {
      return Error(Reason::kTimeout, "waited {} ms in vain for {}", timeout.count(), what);
    }
  }
  return Error(Reason::kCancelled, "the wait for {} was stopped", what);
}

template <typename T>
absl::StatusOr<T> AwaitClaim(const std::shared_ptr<Connection>& connection, std::string_view name,
                             const WaitOptions& options, Poll<T> poll) {
  RETURN_IF_ERROR(ExpectUtf8("the name", name));
  return Await<T>(connection, "another client to build " + Quote(name), options, poll);
}

// Returns nothing if another client still has the claim after `wait`.
absl::StatusOr<std::optional<Claim>> PollClaim(const std::shared_ptr<Connection>& connection,
                                               std::string_view name, milliseconds wait,
                                               const std::stop_token& stop) {
  v1::ClaimRequest request;
  request.set_name(std::string(name));
  request.set_wait_ms(wait.count());
  v1::ClaimResponse response;
  RETURN_IF_ERROR(connection->calls().Unary(request, response, {wait, stop}));
  if (response.has_bundle()) return PrivateAccess::Make<Claim>(wire::FromProto(response.bundle()));
  if (response.claim().empty()) return std::nullopt;
  return PrivateAccess::Adopt<Claim>(connection, Reference::Kind::kClaim, response.claim());
}

}  // namespace

absl::StatusOr<BundleInfo> Client::WaitForVersion(std::string_view name,
                                                  std::uint64_t after_version,
                                                  const WaitOptions& options) const {
  RETURN_IF_ERROR(ExpectUtf8("the name", name));
  v1::WaitForVersionRequest request;
  request.set_name(std::string(name));
  request.set_after_version(after_version);
  const std::string what = after_version == kAbsent ? Quote(name)
                                                    : fmt::format("a version of {} other than {}",
                                                                  Quote(name), after_version);
  return Await<BundleInfo>(
      connection_, what, options,
      [&](milliseconds wait) -> absl::StatusOr<std::optional<BundleInfo>> {
        request.set_wait_ms(wait.count());
        v1::WaitForVersionResponse response;
        RETURN_IF_ERROR(connection_->calls().Unary(request, response, {wait, options.stop}));
        if (!response.has_bundle()) return std::nullopt;
        return wire::FromProto(response.bundle());
      });
}

absl::StatusOr<Claim> Client::Claim(std::string_view name, const WaitOptions& options) const {
  return AwaitClaim<gpumemd::Claim>(connection_, name, options, [&](milliseconds wait) {
    return PollClaim(connection_, name, wait, options.stop);
  });
}

absl::StatusOr<Bundle> Client::OpenOrBuild(std::string_view name,
                                           const std::function<absl::StatusOr<Tensors>()>& build,
                                           const PublishOptions& publish,
                                           const WaitOptions& wait) const {
  using Outcome = std::variant<Bundle, gpumemd::Claim>;
  const auto poll = [&](milliseconds time) -> absl::StatusOr<std::optional<Outcome>> {
    while (true) {
      // Opening comes first: it is the usual case, and read-only credentials may do it.
      const absl::StatusOr<Bundle> bundle = OpenAndRemember(connection_, name);
      if (bundle.ok()) return *bundle;
      // A damaged bundle without a source has lost its name, so it is built again.
      const bool damaged = ReasonOf(bundle.status()) == Reason::kBadFile;
      if (!damaged && ReasonOf(bundle.status()) != Reason::kUnknownBundle) return bundle.status();
      ASSIGN_OR_RETURN(const auto claim, PollClaim(connection_, name, time, wait.stop));
      if (!claim) return std::nullopt;
      if (claim->granted()) return *claim;
      if (damaged) return bundle.status();
    }
  };
  ASSIGN_OR_RETURN(const Outcome outcome, AwaitClaim<Outcome>(connection_, name, wait, poll));
  if (const Bundle* bundle = std::get_if<Bundle>(&outcome)) return *bundle;

  ASSIGN_OR_RETURN(Tensors tensors, build());
  PublishOptions if_absent = publish;
  if_absent.expected_version = kAbsent;
  const absl::Status published = Publish(name, tensors, if_absent).status();
  connection_->releases().Group([&tensors] { tensors.clear(); });
  // A claim keeps nobody from publishing. If another client did so first, its version is opened.
  if (ReasonOf(published) != Reason::kVersionMismatch) RETURN_IF_ERROR(published);
  return Open(name);
}

absl::Status Claim::Release() const { return granted() ? reference_->Release() : absl::OkStatus(); }

}  // namespace gpumemd
