#pragma once

#include <array>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "server/sources/backoff.h"
#include "server/sources/http_exchange.h"
#include "server/sync/error_latch.h"
#include "server/tenancy/tenant.h"

namespace gpumemd::server {

// What a service means by a response that is no success, with the start of its body. Reason::
// kUnreachable asks for another attempt.
using Explain = absl::FunctionRef<absl::Status(const HttpExchange&, const std::string& body)>;

// The meaning of the response's status code. `detail` is the service's own word on it, if any.
absl::Status ExplainStatusCode(const HttpExchange& response, std::string_view detail = {});

// The requests of one load: their connections, redirects and retries. It must outlive its
// exchanges. Thread-safe.
class HttpSession {
 public:
  // What the arguments refer to must outlive this.
  HttpSession(const RetryPolicy& policy, ByteCounter& received)
      : policy_(policy), received_(received) {}

  // Makes all its requests fail, now and later.
  void Cancel(const absl::Status& cause) { cancelled_.Update(cause); }
  Interrupt interrupt() const { return interrupt_; }
  Backoff NewBackoff() const { return Backoff(policy_); }
  void Count(std::uint64_t bytes) { received_ += bytes; }

  // One attempt, through any redirects. The response may have any other status.
  absl::StatusOr<std::unique_ptr<HttpExchange>> Send(HttpRequest request);
  // The error for a response that is no success. Tells `backoff` of throttling.
  static absl::Status Refusal(HttpExchange& response, Explain explain, Backoff& backoff);

  struct Document {
    std::string body;
    std::string link;  // The header that leads to its next page.
  };
  // The whole answer of an API, in as many attempts as it takes.
  absl::StatusOr<Document> Fetch(absl::FunctionRef<absl::StatusOr<HttpRequest>()> make_request,
                                 Explain explain);

 private:
  HttpConnection TakeConnection(bool public_only);

  const RetryPolicy policy_;
  ByteCounter& received_;
  ErrorLatch cancelled_;
  const std::function<absl::Status()> interrupt_ = [this] { return cancelled_.status(); };

  std::mutex mutex_;  // Guards what follows.
  // Connections for public_only requests are kept apart, as libcurl reuses an open socket without a
  // check of its address.
  std::array<std::vector<HttpConnection>, 2> idle_;
};

}  // namespace gpumemd::server
