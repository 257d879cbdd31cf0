#pragma once

#include <map>
#include <memory>
#include <string>

#include "server/sources/http_session.h"
#include "server/sources/url.h"

namespace gpumemd::server {

// What a listing says of a name.
struct Object {
  bool is_folder = false;
  std::uint64_t size = 0;
  // At most one of these three tells its bytes from any others. The first is without its quotes,
  // and the others are hexadecimal.
  std::string etag = {};
  std::string sha256 = {};
  std::string git_sha1 = {};
};

using Listing = std::map<std::string, Object>;

// Bounds what a listing can cost.
inline constexpr std::size_t kMaxListedObjects = 100'000;

// A service that has files at URLs: what is particular to it. Paths are as in SourceUrl, without a
// slash at the end. Thread-safe.
class ObjectStore {
 public:
  virtual ~ObjectStore() = default;

  // Whether it has nothing that is not in a listing.
  virtual bool lists_everything() const { return false; }
  // Empty for what is no folder. kUnsupported if it has no listings.
  virtual absl::StatusOr<Listing> List(const std::string& folder) = 0;

  // Asked for each attempt, as credentials expire.
  virtual absl::StatusOr<HttpRequest> RequestFor(const std::string& path) = 0;
  // The error for a response that is no success. Reason::kUnreachable asks for another attempt.
  virtual absl::Status ExplainRefusal(const HttpExchange& response, const std::string& body) = 0;
  // All that says which file a path is, as an ETag means nothing beyond that. It may be secret.
  virtual std::string PlaceOf(const std::string& path) const = 0;
};

// `session` must outlive these. The first is pinned to the commit that the URL's revision is now.
absl::StatusOr<std::unique_ptr<ObjectStore>> OpenHubModel(HttpSession& session,
                                                          const SourceUrl& url);
absl::StatusOr<std::unique_ptr<ObjectStore>> OpenS3Bucket(HttpSession& session,
                                                          const SourceUrl& url);
std::unique_ptr<ObjectStore> OpenWebServer(const SourceUrl& url);

}  // namespace gpumemd::server
