#include "server/sources/remote_object.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "common/format/file.h"
#include "common/status.h"

namespace gpumemd::server {
namespace {

// Of "bytes 0-99/1000".
struct ContentRange {
  std::uint64_t first;
  std::uint64_t file_size;
};

std::optional<ContentRange> ParseContentRange(std::string_view header) {
  const auto [unit, range] = SplitWord(header);
  const auto first = ParseNumber(range.substr(0, range.find('-')));
  const auto size = ParseNumber(range.substr(range.find('/') + 1));
  if (unit != "bytes" || !first || !size) return std::nullopt;
  return ContentRange{*first, *size};
}

// A weak one may stay the same while the bytes change.
std::string StrongEtagOf(const HttpExchange& response) {
  std::string etag = response.Header("ETag");
  if (etag.starts_with("W/")) return "";
  std::erase(etag, '"');
  return etag;
}

}  // namespace

std::optional<Object> RemoteObject::version() const {
  const std::lock_guard lock(mutex_);
  return version_;
}

bool RemoteObject::is_pinned() const {
  const std::optional<Object> known = version();
  return known && !(known->etag.empty() && known->sha256.empty() && known->git_sha1.empty());
}

bool RemoteObject::ignores_ranges() const {
  const std::lock_guard lock(mutex_);
  return ignores_ranges_;
}

void RemoteObject::SetSize(std::uint64_t size) {
  const std::lock_guard lock(mutex_);
  if (version_) version_->size = size;
}

absl::StatusOr<RemoteObject::Body> RemoteObject::Request(ByteRange range, Backoff& backoff) {
  const std::string etag = version().value_or(Object()).etag;
  if (std::ranges::any_of(etag, absl::ascii_iscntrl)) {
    return Error(Reason::kSourceFailed, "its ETag has a control character");
  }
  std::vector<std::string> headers = {Format("Range: bytes={}-{}", range.begin, range.end - 1)};
  if (!etag.empty()) headers.push_back(Format(R"(If-Match: "{}")", etag));
  ASSIGN_OR_RETURN(auto response, Send(headers));
  const int status = response->status();
  if (status == 412) return format::ChangedWhileRead();
  if (status == 416) {
    if (range.begin > 0) return format::ChangedWhileRead();
    RETURN_IF_ERROR(CheckVersion(0, *response));
    return Body{std::move(response)};
  }
  if (status == 200) {
    const auto size = ParseNumber(response->Header("Content-Length"));
    RETURN_IF_ERROR(CheckVersion(size.value_or(kUnknownSize), *response));
    const std::lock_guard lock(mutex_);
    ignores_ranges_ = true;
    return Body{std::move(response)};
  }
  if (status != 206) {
    return HttpSession::Refusal(*response, std::bind_front(&ObjectStore::ExplainRefusal, &store_),
                                backoff);
  }
  const std::string header = response->Header("Content-Range");
  const std::optional<ContentRange> sent = ParseContentRange(header);
  if (!sent || sent->first != range.begin) {
    return Error(Reason::kUnreachable, "{} sends the range {} when it is asked for {}-{}",
                 response->origin().host, Quote(header), range.begin, range.end - 1);
  }
  RETURN_IF_ERROR(CheckVersion(sent->file_size, *response));
  return Body{std::move(response), range.begin};
}

absl::StatusOr<std::unique_ptr<HttpExchange>> RemoteObject::Send(
    const std::vector<std::string>& headers) {
  const auto is_success = [](const HttpExchange& response) { return response.status() / 100 == 2; };
  std::unique_lock lock(mutex_);
  std::optional<HttpRequest> shortcut = redirected_;
  lock.unlock();
  if (shortcut) {
    shortcut->headers = headers;
    auto response = session_.Send(*std::move(shortcut));
    if (response.ok() && is_success(**response)) return response;
    lock.lock();
    redirected_.reset();
    lock.unlock();
    // A signed URL that has expired is refused in many ways, and the service has a new one.
    const int status = response.ok() ? (*response)->status() : 0;
    if (status / 100 != 4 || status == 429) return response;
  }
  ASSIGN_OR_RETURN(HttpRequest request, store_.RequestFor(path_));
  request.headers = headers;
  ASSIGN_OR_RETURN(auto response, session_.Send(request));
  const HttpRequest& last = response->request();
  if (is_success(*response) && last.url != request.url && !last.credentials) {
    lock.lock();
    redirected_ = last;
  }
  return response;
}

absl::Status RemoteObject::CheckVersion(std::uint64_t size, const HttpExchange& response) {
  const std::string etag = StrongEtagOf(response);
  const std::lock_guard lock(mutex_);
  if (!version_) version_ = {.size = size, .etag = etag};
  // Not all servers heed If-Match.
  if (!version_->etag.empty() && etag != version_->etag) return format::ChangedWhileRead();
  if (size == kUnknownSize || size == version_->size) return absl::OkStatus();
  return format::ChangedWhileRead();
}

}  // namespace gpumemd::server
