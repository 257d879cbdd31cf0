#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "common/base/range.h"
#include "server/sources/object_store.h"

namespace gpumemd::server {

// One version of a file of a store, and the requests for its bytes. Thread-safe.
class RemoteObject {
 public:
  // A response, whose body goes on at `position` of the file.
  struct Body {
    std::unique_ptr<HttpExchange> response;
    std::uint64_t position = 0;
  };

  // `listed` is what a listing says of it. Without that, the first response counts.
  RemoteObject(HttpSession& session, ObjectStore& store, std::string path,
               std::optional<Object> listed)
      : session_(session), store_(store), path_(std::move(path)), version_(std::move(listed)) {}

  // Nothing before the first response, unless it was listed.
  std::optional<Object> version() const;
  // Whether two requests are sure to be of the same bytes.
  bool is_pinned() const;
  bool ignores_ranges() const;

  // One attempt. The body begins at the range or before, and is of the version, whose size may be
  // kUnknownSize after a first response.
  absl::StatusOr<Body> Request(ByteRange range, Backoff& backoff);
  void SetSize(std::uint64_t size);

  static constexpr std::uint64_t kUnknownSize = UINT64_MAX;

 private:
  absl::StatusOr<std::unique_ptr<HttpExchange>> Send(const std::vector<std::string>& headers);
  // Takes what the first response says of the file as its version, and checks later ones against
  // that.
  absl::Status CheckVersion(std::uint64_t size, const HttpExchange& response);

  HttpSession& session_;
  ObjectStore& store_;
  const std::string path_;

  mutable std::mutex mutex_;  // Guards what follows.
  std::optional<Object> version_;
  bool ignores_ranges_ = false;
  // Where the last redirect led, which saves asking the service again for each range.
  std::optional<HttpRequest> redirected_;
};

}  // namespace gpumemd::server
