#include "server/sources/http_session.h"

#include <algorithm>

#include "common/status.h"

namespace gpumemd::server {
namespace {

constexpr int kMaxRedirects = 10;
constexpr std::size_t kMaxErrorBytes = 16 * kKiB;
constexpr std::size_t kMaxDocumentBytes = 64 * kMiB;

bool IsRedirect(int status) {
  return status == 301 || status == 302 || status == 303 || status == 307 || status == 308;
}

// From Retry-After, or from the hub's `RateLimit: "resolvers";r=0;t=55`.
std::chrono::seconds ThrottledFor(const HttpExchange& response) {
  std::chrono::seconds time = response.RetryAfter();
  const std::string limit = response.Header("RateLimit");
  if (response.status() != 429 || limit.find("r=0") == std::string::npos) return time;
  for (const std::string_view part : Split(limit, ';')) {
    if (!Trim(part).starts_with("t=")) continue;
    const std::uint64_t seconds = ParseNumber(Trim(part).substr(2)).value_or(0);
    time = std::max(time, std::chrono::seconds(std::min<std::uint64_t>(seconds, INT32_MAX)));
  }
  return time;
}

}  // namespace

absl::Status ExplainStatusCode(const HttpExchange& response, std::string_view detail) {
  const int status = response.status();
  Reason reason = Reason::kSourceFailed;
  if (status == 404 || status == 410) reason = Reason::kUnknownFile;
  if (status == 401 || status == 403) reason = Reason::kPermissionDenied;
  if (status == 408 || status == 429 || (status >= 500 && status != 501))
    reason = Reason::kUnreachable;
  return Error(reason, "{} answers with HTTP status {}{}", response.origin().host, status,
               detail.empty() ? "" : ": " + Quote(detail));
}

absl::StatusOr<std::unique_ptr<HttpExchange>> HttpSession::Send(HttpRequest request) {
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    ASSIGN_OR_RETURN(auto response, HttpExchange::Start(TakeConnection(request.public_only),
                                                        request, policy_.timeout, interrupt_));
    // A form has credentials in it.
    if (!IsRedirect(response->status()) || !request.form.empty()) return response;
    request.url = response->Location();
    if (request.url.empty()) return response;
    const Origin& from = response->origin();
    const Origin to = Origin::Of(request.url);
    if (to.scheme != "https" && to.scheme != from.scheme) {
      return Error(Reason::kPermissionDenied, "{} redirects from {} to {}", from.host, from.scheme,
                   Quote(to.scheme));
    }
    if (to != from) request.credentials.reset();
    request.public_only |= response->IsPublic();
    response->ReadText(kMaxErrorBytes).IgnoreError();  // So the socket can be used again.
  }
  return Error(Reason::kSourceFailed, "{} redirects more than {} times",
               Origin::Of(request.url).host, kMaxRedirects);
}

absl::Status HttpSession::Refusal(HttpExchange& response, Explain explain, Backoff& backoff) {
  absl::Status status = explain(response, response.ReadText(kMaxErrorBytes).value_or(""));
  const std::chrono::seconds time = ThrottledFor(response);
  if (ReasonOf(status) == Reason::kUnreachable && (response.status() == 429 || time.count() > 0)) {
    backoff.NoteThrottled(time);
  }
  return status;
}

absl::StatusOr<HttpSession::Document> HttpSession::Fetch(
    absl::FunctionRef<absl::StatusOr<HttpRequest>()> make_request, Explain explain) {
  Backoff backoff = NewBackoff();
  const auto attempt = [&]() -> absl::StatusOr<Document> {
    ASSIGN_OR_RETURN(HttpRequest request, make_request());
    ASSIGN_OR_RETURN(const auto response, Send(std::move(request)));
    if (response->status() != 200) return Refusal(*response, explain, backoff);
    ASSIGN_OR_RETURN(std::string body, response->ReadText(kMaxDocumentBytes));
    Count(body.size());
    if (body.size() < kMaxDocumentBytes) return Document{std::move(body), response->Header("Link")};
    return Error(Reason::kSourceFailed, "{} answers with more than {} bytes",
                 response->origin().host, kMaxDocumentBytes);
  };
  while (true) {
    auto document = attempt();
    if (document.ok()) return document;
    RETURN_IF_ERROR(backoff.Pause(document.status(), interrupt_));
  }
}

HttpConnection HttpSession::TakeConnection(bool public_only) {
  std::vector<HttpConnection>& idle = idle_.at(public_only ? 1 : 0);
  const std::lock_guard lock(mutex_);
  if (idle.empty()) idle.push_back(NewHttpConnection());
  const HttpConnection connection = std::move(idle.back());
  idle.pop_back();
  return {connection.get(), [this, &idle, connection](CURLM*) {
            const std::lock_guard lock(mutex_);
            idle.push_back(connection);
          }};
}

}  // namespace gpumemd::server
