// A model of the Hugging Face Hub, at one commit.

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/base/environment.h"
#include "common/base/small_file.h"
#include "common/status.h"
#include "server/sources/object_store.h"

namespace gpumemd::server {
namespace {

constexpr std::size_t kSha1Digits = 40;
constexpr std::size_t kSha256Digits = 64;

bool IsHex(std::string_view text, std::size_t digits) {
  return text.size() == digits && std::ranges::all_of(text, absl::ascii_isxdigit);
}

// From where huggingface_hub has it. Empty if there is none.
absl::StatusOr<std::string> FindHubToken() {
  const std::string token =
      OrEnvironment({}, "HF_TOKEN", OrEnvironment({}, "HUGGING_FACE_HUB_TOKEN"));
  if (!Trim(token).empty()) return CleanToken(token, "HF_TOKEN");
  const std::string caches =
      OrEnvironment({}, "XDG_CACHE_HOME", OrEnvironment({}, "HOME") + "/.cache");
  const std::string home = OrEnvironment({}, "HF_HOME", caches + "/huggingface");
  const std::string path = OrEnvironment({}, "HF_TOKEN_PATH", home + "/token");
  std::error_code error;
  if (const auto size = std::filesystem::file_size(path, error); error || size == 0) return "";
  return ReadToken(path);
}

// The URL in `<URL>; rel="next"`, or nothing.
std::string NextPage(std::string_view links) {
  const std::size_t relation = links.find(R"(rel="next")");
  const std::size_t begin = links.rfind('<', relation);
  if (relation == std::string_view::npos || begin == std::string_view::npos) return "";
  return std::string(links.substr(begin + 1, links.find('>', begin) - begin - 1));
}

class HubModel final : public ObjectStore {
 public:
  HubModel(HttpSession& session, const SourceUrl& url, std::string token)
      : session_(session),
        endpoint_(
            absl::StripSuffix(OrEnvironment({}, "HF_ENDPOINT", "https://huggingface.co"), "/")),
        token_(std::move(token)),
        name_(url.path.substr(0, url.path.find('/'))),
        id_(url.authority + '/' + EncodeComponent(name_)) {}

  absl::Status Pin(const std::string& revision) {
    try {
      const std::string api = Format("{}/api/models/{}", endpoint_, id_);
      ASSIGN_OR_RETURN(const auto model,
                       Ask(Format("{}/revision/{}", api, EncodeComponent(revision))));
      commit_ = nlohmann::json::parse(model.body).at("sha");
      if (!IsHex(commit_, kSha1Digits)) return Unintelligible();
      return ListAll(Format("{}/tree/{}?recursive=true", api, commit_));
    } catch (const nlohmann::json::exception&) {
      return Unintelligible();
    }
  }

  bool lists_everything() const override { return true; }

  absl::StatusOr<Listing> List(const std::string& folder) override {
    const auto found = folders_.find(folder);
    return found == folders_.end() ? Listing() : found->second;
  }

  absl::StatusOr<HttpRequest> RequestFor(const std::string& path) override {
    return Authorized(Format("{}/{}/resolve/{}/{}", endpoint_, id_, commit_,
                             EncodePath(path.substr(name_.size() + 1))));
  }

  absl::Status ExplainRefusal(const HttpExchange& response, const std::string& /*body*/) override {
    absl::Status status = ExplainStatusCode(response, response.Header("X-Error-Message"));
    if (ReasonOf(status) != Reason::kPermissionDenied) return status;
    // The hub answers so for a model that does not exist, too.
    return Error(Reason::kPermissionDenied, "{}; check the model's name, and {}", MessageOf(status),
                 token_.empty() ? "give the daemon HF_TOKEN if it is private or gated"
                                : "that the daemon's HF_TOKEN may read it");
  }

  std::string PlaceOf(const std::string& path) const override { return path; }

 private:
  absl::Status Unintelligible() const {
    return Error(Reason::kSourceFailed, "{} does not answer as the Hugging Face Hub does",
                 Origin::Of(endpoint_).host);
  }

  HttpRequest Authorized(std::string url) const {
    HttpRequest request{std::move(url)};
    if (!token_.empty()) request.credentials = {{"Authorization: Bearer " + token_}};
    return request;
  }

  absl::StatusOr<HttpSession::Document> Ask(const std::string& url) {
    return session_.Fetch([&] { return Authorized(url); },
                          std::bind_front(&HubModel::ExplainRefusal, this));
  }

  absl::Status ListAll(const std::string& first_page) {
    std::size_t count = 0;
    for (std::string url = first_page; !url.empty();) {
      ASSIGN_OR_RETURN(const auto page, Ask(url));
      const nlohmann::json entries = nlohmann::json::parse(page.body);
      if (count += entries.size(); count > kMaxListedObjects) {
        return Error(Reason::kBadFile, "it has more than {} files", kMaxListedObjects);
      }
      for (const nlohmann::json& entry : entries) {
        if (entry.at("type") == "file") RETURN_IF_ERROR(AddFile(entry));
      }
      // Only the query is taken, as a mirror passes on links to the hub itself.
      const std::string next = NextPage(page.link);
      if (entries.empty() || next.find('?') == std::string::npos) break;
      url = first_page.substr(0, first_page.find('?')) + next.substr(next.find('?'));
    }
    return absl::OkStatus();
  }

  absl::Status AddFile(const nlohmann::json& entry) {
    Object object{.size = entry.at("size")};
    if (const auto lfs = entry.find("lfs"); lfs != entry.end() && !lfs->is_null()) {
      object.sha256 = lfs->at("oid");
    } else {
      object.git_sha1 = entry.at("oid");
    }
    // Those who may not read a gated model see stars instead.
    if (!IsHex(object.sha256, kSha256Digits) && !IsHex(object.git_sha1, kSha1Digits)) {
      object = {.size = object.size};
    }
    const std::string inside = entry.at("path");
    if (inside.starts_with('/') || inside.size() > PATH_MAX) return Unintelligible();
    for (std::filesystem::path path = name_ + '/' + inside; !path.empty();
         path = path.parent_path()) {
      folders_[path.parent_path()][path.filename()] = std::exchange(object, {.is_folder = true});
    }
    return absl::OkStatus();
  }

  HttpSession& session_;
  const std::string endpoint_;
  const std::string token_;
  const std::string name_;
  const std::string id_;  // ORG/NAME
  // These two do not change after Pin.
  std::string commit_;
  std::map<std::string, Listing> folders_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ObjectStore>> OpenHubModel(HttpSession& session,
                                                          const SourceUrl& url) {
  if (url.path.empty() || url.path.starts_with('/')) {
    return Error(Reason::kInvalidArgument, "a model of the hub is hf://ORG/NAME[@REVISION][/PATH]");
  }
  ASSIGN_OR_RETURN(std::string token, FindHubToken());
  auto model = std::make_unique<HubModel>(session, url, std::move(token));
  RETURN_IF_ERROR(model->Pin(url.revision.empty() ? "main" : url.revision));
  return model;
}

}  // namespace gpumemd::server
