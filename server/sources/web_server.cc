// Files at https:// URLs.

#include "common/status.h"
#include "server/sources/object_store.h"

namespace gpumemd::server {
namespace {

class WebServer final : public ObjectStore {
 public:
  explicit WebServer(SourceUrl url) : url_(std::move(url)) {}

  absl::StatusOr<Listing> List(const std::string& /*folder*/) override {
    return Error(Reason::kUnsupported,
                 "HTTP cannot list a folder; name the file of weights, or the index of its shards");
  }

  absl::StatusOr<HttpRequest> RequestFor(const std::string& path) override {
    return HttpRequest{PlaceOf(path)};
  }

  absl::Status ExplainRefusal(const HttpExchange& response, const std::string& /*body*/) override {
    return ExplainStatusCode(response);
  }

  // A signature that covers a whole folder is good for the shards too.
  std::string PlaceOf(const std::string& path) const override {
    return Format("https://{}/{}{}{}", url_.authority,
                  path == url_.path ? url_.encoded_path : EncodePath(path),
                  url_.query.empty() ? "" : "?", url_.query);
  }

 private:
  const SourceUrl url_;
};

}  // namespace

std::unique_ptr<ObjectStore> OpenWebServer(const SourceUrl& url) {
  return std::make_unique<WebServer>(url);
}

}  // namespace gpumemd::server
