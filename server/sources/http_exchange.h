// One HTTP request and its response, by libcurl.

#pragma once

#include <curl/curl.h>

#include <array>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"
#include "server/sync/wait.h"

namespace gpumemd::server {

struct HttpRequest {
  // Credentials are sent only to the URL's own scheme, host and port.
  struct Credentials {
    std::vector<std::string> headers;
    // With a region, the request is signed for S3.
    std::string aws_region = {};
    std::string aws_key_id = {};
    std::string aws_secret = {};
  };

  std::string url;
  std::vector<std::string> headers = {};
  std::optional<Credentials> credentials = {};
  // With a form, it is a POST.
  std::string form = {};
  // The authorities to trust, if not the usual ones.
  std::string ca_file = {};
  // Refuses private addresses, as the request follows a redirect from a public one.
  bool public_only = false;
};

// The parts of a URL that say who gets a request. All are empty for one that is malformed.
struct Origin {
  static Origin Of(const std::string& url);
  bool operator==(const Origin&) const = default;

  std::string scheme;
  std::string host;
  std::string port;
};

// Keeps its sockets open from one exchange to the next.
using HttpConnection = std::shared_ptr<CURLM>;
HttpConnection NewHttpConnection();

// It receives only while it is read, so the body goes straight to where it is wanted. A failure
// that may pass is Reason::kUnreachable. Errors name the host, and no other part of the URL. Not
// thread-safe.
class HttpExchange {
 public:
  // Returns when the response's headers are there. `timeout` is for each silence. `connection` has
  // no other exchange meanwhile, and `interrupt` must outlive the result.
  static absl::StatusOr<std::unique_ptr<HttpExchange>> Start(HttpConnection connection,
                                                             HttpRequest request,
                                                             std::chrono::milliseconds timeout,
                                                             Interrupt interrupt);
  HttpExchange(const HttpExchange&) = delete;
  HttpExchange& operator=(const HttpExchange&) = delete;
  ~HttpExchange();

  const HttpRequest& request() const { return request_; }
  const Origin& origin() const { return origin_; }
  int status() const;
  // Empty if there is none.
  std::string Header(const char* name) const;
  // The target of a redirect, as an absolute URL.
  std::string Location() const;
  // What Retry-After asks for, or zero.
  std::chrono::seconds RetryAfter() const;
  // Whether the server has a public address, or is behind a proxy and so may have.
  bool IsPublic() const;

  // Reads some of the body, and returns how much; zero at its end.
  absl::StatusOr<std::size_t> Read(MutableBytes out);
  // Reads the rest of it, but no more than `limit`.
  absl::StatusOr<std::string> ReadText(std::size_t limit);

 private:
  HttpExchange(HttpConnection connection, HttpRequest request, std::chrono::milliseconds timeout,
               Interrupt interrupt);

  void Configure();
  // Runs the transfer until some of the body has come, or all.
  absl::Status Receive();
  absl::Status Failure(CURLcode code) const;

  static std::size_t OnBody(char* data, std::size_t one, std::size_t size, void* self);
  static curl_socket_t OnSocket(void* self, curlsocktype purpose, curl_sockaddr* address);

  const HttpConnection connection_;
  const HttpRequest request_;
  const Origin origin_;
  const std::chrono::milliseconds timeout_;
  const Interrupt interrupt_;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr,
                                                                       curl_slist_free_all};
  std::array<char, CURL_ERROR_SIZE> error_{};
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_;

  std::optional<CURLcode> result_;
  bool refused_private_ = false;
  MutableBytes wanted_;  // What is left of the reader's buffer.
  std::string surplus_;  // What came beyond that.
  std::size_t surplus_read_ = 0;
  std::uint64_t received_ = 0;
  // The time that it has been waited for since it last made headway.
  std::chrono::steady_clock::duration silence_{};
};

}  // namespace gpumemd::server
