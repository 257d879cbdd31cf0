// A bucket of S3, or of a server that speaks its protocol.

#include <pugixml.hpp>

#include "common/status.h"
#include "server/sources/aws_settings.h"
#include "server/sources/object_store.h"

namespace gpumemd::server {
namespace {

class S3Bucket final : public ObjectStore {
 public:
  S3Bucket(HttpSession& session, std::string name, std::unique_ptr<AwsSettings> settings)
      : session_(session),
        name_(std::move(name)),
        settings_(std::move(settings)),
        endpoint_(settings_->EndpointOf("S3")),
        region_(settings_->region()) {}

  absl::StatusOr<Listing> List(const std::string& folder) override {
    const std::string prefix = folder.empty() ? "" : folder + '/';
    Listing listing;
    std::string token;
    // A page may be empty, so they are counted as if each had a hundred.
    for (std::size_t count = 0; std::max(count, listing.size()) <= kMaxListedObjects;
         count += 100) {
      // libcurl before 8.3 signs a query as it is, so it must be sorted and fully encoded.
      const std::string query =
          Format("?{}delimiter=%2F&list-type=2&prefix={}",
                 token.empty() ? "" : "continuation-token=" + EncodeComponent(token) + '&',
                 EncodeComponent(prefix));
      ASSIGN_OR_RETURN(const auto page,
                       session_.Fetch([&] { return Signed(query); },
                                      std::bind_front(&S3Bucket::ExplainRefusal, this)));
      ASSIGN_OR_RETURN(token, AddPage(page.body, prefix, listing));
      if (token.empty()) return listing;
    }
    return Error(Reason::kBadFile, "it has more than {} objects", kMaxListedObjects);
  }

  absl::StatusOr<HttpRequest> RequestFor(const std::string& path) override {
    return Signed(EncodePath(path));
  }

  absl::Status ExplainRefusal(const HttpExchange& response, const std::string& body) override {
    const AwsError error = AwsError::Parse(body);
    const absl::Status status = ExplainStatusCode(response, error.ToString());
    std::string region = response.Header("x-amz-bucket-region");
    if (region.empty()) region = error.region;
    const bool misdirected = response.status() == 301 || response.status() == 400;
    Reason reason = ReasonOf(status);
    if (error.code == "ExpiredToken" || error.code == "InvalidToken")
      reason = Reason::kPermissionDenied;
    if (error.code == "RequestTimeout") reason = Reason::kUnreachable;
    if (const std::lock_guard lock(mutex_);
        misdirected && IsAwsRegion(region) && region != region_) {
      region_ = region;
      reason = Reason::kUnreachable;
    }
    const auto keys = settings_->CurrentKeys();
    const bool anonymous = reason == Reason::kPermissionDenied && keys.ok() && keys->id.empty();
    return Error(reason, "{}{}", MessageOf(status),
                 anonymous ? "; the daemon has no AWS credentials" : "");
  }

  std::string PlaceOf(const std::string& path) const override {
    return Format("{}/{}/{}", endpoint_, name_, path);
  }

 private:
  // Returns the token for the next page, if there is one.
  static absl::StatusOr<std::string> AddPage(const std::string& body, const std::string& prefix,
                                             Listing& listing) {
    pugi::xml_document xml;
    const bool parsed = xml.load_buffer(body.data(), body.size());
    const pugi::xml_node result = xml.child("ListBucketResult");
    const std::string token = result.child_value("NextContinuationToken");
    const bool truncated = result.child("IsTruncated").text().as_bool();
    if (!parsed || result.empty() || (truncated && token.empty())) {
      return Error(Reason::kSourceFailed, "the server does not list it as S3 does");
    }
    const auto add = [&](std::string_view key, Object object) {
      if (object.is_folder && key.ends_with('/')) key.remove_suffix(1);
      if (!key.starts_with(prefix) || key.size() == prefix.size()) return;
      listing.emplace(key.substr(prefix.size()), std::move(object));
    };
    for (const pugi::xml_node object : result.children("Contents")) {
      std::string etag = object.child_value("ETag");
      std::erase(etag, '"');
      add(object.child_value("Key"),
          {.size = object.child("Size").text().as_ullong(), .etag = etag});
    }
    for (const pugi::xml_node folder : result.children("CommonPrefixes")) {
      add(folder.child_value("Prefix"), {.is_folder = true});
    }
    return truncated ? token : "";
  }

  // `rest` is what follows the slash after the bucket.
  absl::StatusOr<HttpRequest> Signed(const std::string& rest) {
    ASSIGN_OR_RETURN(const AwsSettings::Keys keys, settings_->CurrentKeys());
    const std::lock_guard lock(mutex_);
    HttpRequest request{.url = BucketUrl() + '/' + rest, .ca_file = settings_->ca_file()};
    if (keys.id.empty()) return request;
    // The SHA-256 of an empty body.
    std::vector<std::string> headers = {
        "x-amz-content-sha256: e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"};
    if (!keys.session_token.empty())
      headers.push_back("x-amz-security-token: " + keys.session_token);
    request.credentials = {std::move(headers), region_, keys.id, keys.secret};
    return request;
  }

  // Called with mutex_ held.
  std::string BucketUrl() const {
    if (!endpoint_.empty()) return endpoint_ + '/' + name_;
    // AWS's certificates cover only one label before its own.
    const bool is_label = name_.find_first_of("._") == std::string::npos && ToLower(name_) == name_;
    const std::string host = AwsHost("s3", region_);
    return is_label ? Format("https://{}.{}", name_, host) : Format("https://{}/{}", host, name_);
  }

  HttpSession& session_;
  const std::string name_;
  const std::unique_ptr<AwsSettings> settings_;
  const std::string endpoint_;

  std::mutex mutex_;  // Guards what follows.
  std::string region_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ObjectStore>> OpenS3Bucket(HttpSession& session,
                                                          const SourceUrl& url) {
  ASSIGN_OR_RETURN(auto settings, AwsSettings::Read(session));
  return std::make_unique<S3Bucket>(session, url.authority, std::move(settings));
}

}  // namespace gpumemd::server
