#include "server/sources/http_exchange.h"

#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstring>

#include "common/base/environment.h"
#include "common/status.h"
#include "server/sources/private_address.h"

namespace gpumemd::server {
namespace {

constexpr std::int64_t kReceiveBytes = 512 * kKiB;
// A server that sends less than this in a timeout counts as silent.
constexpr std::uint64_t kHeadwayBytes = 4 * kKiB;
constexpr int kPollMilliseconds = 20;

template <typename T>
T InfoOf(CURL* curl, CURLINFO what) {
  T value{};
  curl_easy_getinfo(curl, what, &value);
  return value;
}

std::string TextOf(CURL* curl, CURLINFO what) {
  const char* text = InfoOf<const char*>(curl, what);
  return text == nullptr ? "" : text;
}

// False for a name.
bool IsPrivateLiteral(std::string host) {
  std::erase_if(host, [](char c) { return c == '[' || c == ']'; });
  const addrinfo hints{.ai_flags = AI_NUMERICHOST};
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) return false;
  const bool is_private = IsPrivate(*found->ai_addr);
  ::freeaddrinfo(found);
  return is_private;
}

absl::Status PrivateRedirect(const Origin& origin) {
  return Error(Reason::kPermissionDenied, "a public server redirects to {}, a private address",
               Quote(origin.host));
}

}  // namespace

Origin Origin::Of(const std::string& url) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parts(curl_url(), curl_url_cleanup);
  if (curl_url_set(parts.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return {};
  const auto get = [&parts](CURLUPart part) {
    char* text = nullptr;
    if (curl_url_get(parts.get(), part, &text, CURLU_DEFAULT_PORT) != CURLUE_OK)
      return std::string();
    return ToLower(std::unique_ptr<char, decltype(&curl_free)>(text, curl_free).get());
  };
  return {get(CURLUPART_SCHEME), get(CURLUPART_HOST), get(CURLUPART_PORT)};
}

HttpConnection NewHttpConnection() {
  [[maybe_unused]] static const CURLcode kInitialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  return {curl_multi_init(), curl_multi_cleanup};
}

absl::StatusOr<std::unique_ptr<HttpExchange>> HttpExchange::Start(HttpConnection connection,
                                                                  HttpRequest request,
                                                                  std::chrono::milliseconds timeout,
                                                                  Interrupt interrupt) {
  std::unique_ptr<HttpExchange> exchange(
      new HttpExchange(std::move(connection), std::move(request), timeout, interrupt));
  // OnSocket sees nothing of what goes through a proxy.
  if (exchange->request_.public_only && IsPrivateLiteral(exchange->origin_.host)) {
    return PrivateRedirect(exchange->origin_);
  }
  exchange->Configure();
  if (curl_multi_add_handle(exchange->connection_.get(), exchange->curl_.get()) != CURLM_OK) {
    return Error(Reason::kSystemError, "libcurl cannot start a request");
  }
  RETURN_IF_ERROR(exchange->Receive());
  return exchange;
}

HttpExchange::HttpExchange(HttpConnection connection, HttpRequest request,
                           std::chrono::milliseconds timeout, Interrupt interrupt)
    : connection_(std::move(connection)),
      request_(std::move(request)),
      origin_(Origin::Of(request_.url)),
      timeout_(timeout),
      interrupt_(interrupt),
      curl_(curl_easy_init(), curl_easy_cleanup) {}

HttpExchange::~HttpExchange() { curl_multi_remove_handle(connection_.get(), curl_.get()); }

void HttpExchange::Configure() {
  const auto set = [this](CURLoption option, auto value) {
    curl_easy_setopt(curl_.get(), option, value);
  };
  const auto set_text = [&set](CURLoption option, const std::string& text) {
    if (!text.empty()) set(option, text.c_str());
  };
  const auto add_headers = [this](const std::vector<std::string>& lines) {
    for (const std::string& line : lines)
      headers_.reset(curl_slist_append(headers_.release(), line.c_str()));
  };
  set_text(CURLOPT_URL, request_.url);
  set(CURLOPT_PROTOCOLS_STR, "http,https");
  // HTTP/2 would put all ranges on one TCP connection.
  set(CURLOPT_HTTP_VERSION, std::int64_t{CURL_HTTP_VERSION_1_1});
  set(CURLOPT_USERAGENT, "gpumemd/" GPUMEMD_VERSION);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_BUFFERSIZE, kReceiveBytes);
  set(CURLOPT_ERRORBUFFER, error_.data());
  set(CURLOPT_WRITEFUNCTION, &OnBody);
  set(CURLOPT_WRITEDATA, this);
  set(CURLOPT_OPENSOCKETFUNCTION, &OnSocket);
  set(CURLOPT_OPENSOCKETDATA, this);
  set_text(CURLOPT_CAINFO, OrEnvironment(request_.ca_file, "SSL_CERT_FILE"));
  set_text(CURLOPT_CAPATH, OrEnvironment({}, "SSL_CERT_DIR"));
  set_text(CURLOPT_POSTFIELDS, request_.form);
  add_headers(request_.headers);
  if (const auto& credentials = request_.credentials) {
    add_headers(credentials->headers);
    if (!credentials->aws_region.empty()) {
      set_text(CURLOPT_AWS_SIGV4, "aws:amz:" + credentials->aws_region + ":s3");
      set_text(CURLOPT_USERNAME, credentials->aws_key_id);
      set_text(CURLOPT_PASSWORD, credentials->aws_secret);
    }
  }
  set(CURLOPT_HTTPHEADER, headers_.get());
}

std::size_t HttpExchange::OnBody(char* data, std::size_t /*one*/, std::size_t size, void* self) {
  HttpExchange& exchange = *static_cast<HttpExchange*>(self);
  const std::size_t direct = std::min(size, exchange.wanted_.size());
  if (direct > 0) std::memcpy(exchange.wanted_.data(), data, direct);
  exchange.wanted_ = exchange.wanted_.subspan(direct);
  exchange.surplus_.append(data + direct, size - direct);
  exchange.received_ += size;
  return size;
}

// This sees the very address that is dialled, whatever the name resolves to at another time.
curl_socket_t HttpExchange::OnSocket(void* self, curlsocktype /*purpose*/, curl_sockaddr* address) {
  HttpExchange& exchange = *static_cast<HttpExchange*>(self);
  // IPv6 has the port at the same place. Another port than the URL's is a proxy's.
  const std::uint16_t port = ntohs(reinterpret_cast<const sockaddr_in&>(address->addr).sin_port);
  if (exchange.request_.public_only && std::to_string(port) == exchange.origin_.port &&
      IsPrivate(address->addr)) {
    exchange.refused_private_ = true;
    return CURL_SOCKET_BAD;
  }
  return ::socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
}

absl::Status HttpExchange::Receive() {
  const std::uint64_t before = received_;
  auto last = std::chrono::steady_clock::now();
  while (!result_) {
    RETURN_IF_ERROR(interrupt_());
    int running = 0;
    if (curl_multi_perform(connection_.get(), &running) != CURLM_OK) result_ = CURLE_OUT_OF_MEMORY;
    int queued = 0;
    if (const CURLMsg* done = curl_multi_info_read(connection_.get(), &queued)) {
      result_ = done->data.result;
    }
    const auto now = std::chrono::steady_clock::now();
    silence_ += now - std::exchange(last, now);
    if (received_ / kHeadwayBytes > before / kHeadwayBytes) silence_ = {};
    if (received_ > before) return absl::OkStatus();
    if (result_) break;
    if (silence_ > timeout_) {
      return Error(Reason::kUnreachable, "{} was silent for {} ms", origin_.host, timeout_.count());
    }
    curl_multi_poll(connection_.get(), nullptr, 0, kPollMilliseconds, nullptr);
  }
  return *result_ == CURLE_OK ? absl::OkStatus() : Failure(*result_);
}

absl::Status HttpExchange::Failure(CURLcode code) const {
  if (refused_private_ && code == CURLE_COULDNT_CONNECT) return PrivateRedirect(origin_);
  constexpr std::array kLasting = {CURLE_PEER_FAILED_VERIFICATION, CURLE_SSL_CACERT_BADFILE,
                                   CURLE_UNSUPPORTED_PROTOCOL, CURLE_URL_MALFORMAT};
  return Error(
      std::ranges::count(kLasting, code) > 0 ? Reason::kSourceFailed : Reason::kUnreachable,
      "cannot read from {}: {}", origin_.host,
      error_.front() != '\0' ? error_.data() : curl_easy_strerror(code));
}

int HttpExchange::status() const {
  return static_cast<int>(InfoOf<std::int64_t>(curl_.get(), CURLINFO_RESPONSE_CODE));
}

std::string HttpExchange::Header(const char* name) const {
  curl_header* header = nullptr;
  const bool found = curl_easy_header(curl_.get(), name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK;
  return found ? std::string(Trim(header->value)) : "";
}

std::string HttpExchange::Location() const {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url(curl_url(), curl_url_cleanup);
  const std::string location = Header("Location");
  char* text = nullptr;
  if (location.empty() ||
      curl_url_set(url.get(), CURLUPART_URL, request_.url.c_str(), 0) != CURLUE_OK ||
      curl_url_set(url.get(), CURLUPART_URL, location.c_str(), CURLU_DISALLOW_USER) != CURLUE_OK ||
      curl_url_get(url.get(), CURLUPART_URL, &text, 0) != CURLUE_OK) {
    return "";
  }
  return std::unique_ptr<char, decltype(&curl_free)>(text, curl_free).get();
}

std::chrono::seconds HttpExchange::RetryAfter() const {
  return std::chrono::seconds(
      std::clamp<curl_off_t>(InfoOf<curl_off_t>(curl_.get(), CURLINFO_RETRY_AFTER), 0, INT32_MAX));
}

bool HttpExchange::IsPublic() const {
  const bool proxied =
      std::to_string(InfoOf<std::int64_t>(curl_.get(), CURLINFO_PRIMARY_PORT)) != origin_.port;
  return !IsPrivateLiteral(proxied ? origin_.host : TextOf(curl_.get(), CURLINFO_PRIMARY_IP));
}

absl::StatusOr<std::size_t> HttpExchange::Read(MutableBytes out) {
  if (surplus_read_ < surplus_.size()) {
    const std::size_t size =
        surplus_.copy(reinterpret_cast<char*>(out.data()), out.size(), surplus_read_);
    surplus_read_ += size;
    return size;
  }
  surplus_.clear();
  surplus_read_ = 0;
  wanted_ = out;
  const absl::Status status = Receive();
  const std::size_t size = out.size() - std::exchange(wanted_, {}).size();
  RETURN_IF_ERROR(status);
  return size;
}

absl::StatusOr<std::string> HttpExchange::ReadText(std::size_t limit) {
  std::string text;
  std::array<char, 16 * kKiB> part{};
  while (text.size() < limit) {
    const auto room = std::span(part).first(std::min(part.size(), limit - text.size()));
    ASSIGN_OR_RETURN(const std::size_t size, Read(std::as_writable_bytes(room)));
    if (size == 0) break;
    text.append(part.data(), size);
  }
  return text;
}

}  // namespace gpumemd::server
