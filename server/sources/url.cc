#include "server/sources/url.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <memory>

#include "absl/strings/ascii.h"
#include "common/base/address.h"
#include "common/base/bytes.h"
#include "server/catalogue/bundle.h"

namespace gpumemd::server {
namespace {

using Scheme = SourceUrl::Scheme;
using CurlText = std::unique_ptr<char, decltype(&curl_free)>;

// In the order of Scheme.
constexpr auto kSchemeNames = std::to_array<std::string_view>({"hf", "s3", "https", "gpumemd"});
constexpr std::string_view kAfterScheme = "://";
constexpr std::size_t kMaxUrlBytes = 16 * kKiB;

Status BadUrl(std::string_view why) { return Error(Reason::kInvalidArgument, "the URL {}", why); }

// Removes the first `separator` and all after it from `text`, and returns the latter.
std::string CutAt(std::string& text, char separator) {
  const std::size_t at = text.find(separator);
  if (at == std::string::npos) return "";
  std::string rest = text.substr(at + 1);
  text.resize(at);
  return rest;
}

std::string Decode(const std::string& text) {
  int size = 0;
  const CurlText decoded(curl_easy_unescape(nullptr, text.c_str(), 0, &size), curl_free);
  return {decoded.get(), static_cast<std::size_t>(size)};
}

Status CompleteHttps(SourceUrl& url) {
  CutAt(url.path, '#');
  url.query = CutAt(url.path, '?');
  if (ToLower(url.path).find("%2f") != std::string::npos) return BadUrl("has an encoded slash");
  const bool is_encoded = std::ranges::all_of(url.path, absl::ascii_isgraph);
  url.encoded_path = is_encoded ? url.path : EncodePath(Decode(url.path));
  url.path = Decode(url.path);
  url.authority = ToLower(url.authority);
  if (url.authority.ends_with(":443")) url.authority.resize(url.authority.size() - 4);
  return OkStatus();
}

Status CompleteHub(SourceUrl& url) {
  std::string name = url.path;
  std::string rest = CutAt(name, '/');
  const bool has_revision = name.find('@') != std::string::npos;
  url.revision = Decode(CutAt(name, '@'));
  if (url.revision == "refs") {  // As in refs/pr/7.
    for (int part = 0; part < 2; ++part) {
      std::string after = CutAt(rest, '/');
      url.revision += '/' + std::exchange(rest, std::move(after));
    }
  }
  if (has_revision && (url.revision.empty() || url.revision.starts_with('.'))) {
    return BadUrl("has no revision after its @");
  }
  url.path = rest.empty() ? name : name + '/' + rest;
  return OkStatus();
}

Status CheckAuthority(const SourceUrl& url) {
  const bool is_host = url.scheme == Scheme::kHttps || url.scheme == Scheme::kDaemon;
  const std::string_view marks = is_host ? "-._:[]" : "-._";
  const auto fits = [marks](char c) {
    return absl::ascii_isalnum(c) || marks.find(c) != std::string_view::npos;
  };
  if (url.authority.empty() || url.authority.starts_with('.') ||
      !std::ranges::all_of(url.authority, fits)) {
    return BadUrl("needs a plain host, bucket or organization after ://, with no user or password");
  }
  if (url.scheme != Scheme::kDaemon) return OkStatus();
  const auto address = Address::Parse(url.authority);
  if (address.ok() && !address->is_unix()) return OkStatus();
  return BadUrl("of a daemon is gpumemd://HOST:PORT/NAME");
}

// A server may resolve these, and so leave a root. A bundle's name is only text.
Status CheckSegments(const SourceUrl& url) {
  if (url.scheme == Scheme::kDaemon) return OkStatus();
  for (const std::string_view segment : Split(url.path, '/')) {
    const std::string_view name =
        segment.substr(0, segment.find(';'));  // As Java's servers read it.
    if (name == "." || name == ".." || segment.find('\\') != std::string_view::npos ||
        std::ranges::any_of(segment, absl::ascii_iscntrl)) {
      return BadUrl(R"(has ".", "..", a backslash or a control character in its path)");
    }
  }
  return OkStatus();
}

bool Contains(const SourceUrl& root, const SourceUrl& url) {
  if (root.scheme != url.scheme || root.authority != url.authority) return false;
  if (root.path.empty()) return true;
  return (url.path + '/').starts_with(root.path.ends_with('/') ? root.path : root.path + '/');
}

}  // namespace

StatusOr<SourceUrl> SourceUrl::Parse(std::string_view text) {
  const std::string name = ToLower(text.substr(0, text.find(kAfterScheme)));
  const auto* known = std::ranges::find(kSchemeNames, name);
  if (!IsUrl(text) || known == kSchemeNames.end()) {
    return BadUrl("must begin with hf://, s3://, https:// or gpumemd://");
  }
  if (text.size() > kMaxUrlBytes || std::ranges::any_of(text, absl::ascii_iscntrl)) {
    return BadUrl(Format("has a control character, or more than {} bytes", kMaxUrlBytes));
  }
  SourceUrl url{static_cast<Scheme>(known - kSchemeNames.begin()),
                std::string(text.substr(name.size() + kAfterScheme.size()))};
  url.path = CutAt(url.authority, '/');
  if (url.scheme == Scheme::kHttps) RETURN_IF_ERROR(CompleteHttps(url));
  if (url.scheme == Scheme::kHub) RETURN_IF_ERROR(CompleteHub(url));
  RETURN_IF_ERROR(CheckAuthority(url));
  RETURN_IF_ERROR(CheckSegments(url));
  return url;
}

StatusOr<SourceUrl> SourceUrl::ParseRoot(std::string_view text) {
  ASSIGN_OR_RETURN(SourceUrl root, Parse(text));
  if (root.revision.empty() && root.query.empty()) return root;
  return BadUrl("of a model root can have no revision and no query");
}

Status SourceUrl::ExpectBeneath(const std::vector<std::string>& roots) const {
  std::vector<std::string> alike;
  for (const std::string& text : roots) {
    const auto root = Parse(text);
    if (!root.ok() || root->scheme != scheme) continue;
    if (Contains(*root, *this)) return OkStatus();
    alike.push_back(Quote(root->ToString()));
  }
  if (!alike.empty()) {
    return Error(Reason::kPermissionDenied, "{} is outside the model roots ({})", Quote(ToString()),
                 Join(alike));
  }
  return Error(Reason::kPermissionDenied,
               "there is no model root to fetch {} from: start the daemon with --model-root {}",
               Quote(ToString()), SourceUrl{scheme, authority}.ToString());
}

std::string SourceUrl::ToString() const {
  std::string shown = scheme == Scheme::kHttps ? EncodePath(path) : path;
  if (!revision.empty()) {
    shown.insert(std::min(shown.find('/'), shown.size()), '@' + EncodeComponent(revision));
  }
  return Format("{}://{}{}{}", kSchemeNames.at(static_cast<std::size_t>(scheme)), authority,
                shown.empty() ? "" : "/", shown);
}

std::string ShownSource(const std::string& source) {
  const auto url = SourceUrl::Parse(source);
  if (!url.ok() || url->scheme != Scheme::kHttps) return source;
  return url->ToString() + std::string(url->query.empty() ? "" : kHiddenQuery);
}

std::string EncodeComponent(std::string_view text) {
  return CurlText(curl_easy_escape(nullptr, std::string(text).c_str(), 0), curl_free).get();
}

std::string EncodePath(std::string_view path) {
  std::vector<std::string> segments;
  for (const std::string_view segment : Split(path, '/'))
    segments.push_back(EncodeComponent(segment));
  return Join(segments, "/");
}

}  // namespace gpumemd::server
