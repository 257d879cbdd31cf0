#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/base/status.h"

namespace gpumemd::server {

// Where a model is, if not on this host. No error shows a password or a query.
struct SourceUrl {
  enum class Scheme : std::uint8_t { kHub, kS3, kHttps, kDaemon };

  static StatusOr<SourceUrl> Parse(std::string_view text);
  // For a model root, which has neither a revision nor a query.
  static StatusOr<SourceUrl> ParseRoot(std::string_view text);

  // Fails unless it is one of `roots`, or beneath one. Those that are folders do not count.
  Status ExpectBeneath(const std::vector<std::string>& roots) const;
  // The form that Parse reads, without the query.
  std::string ToString() const;

  Scheme scheme = Scheme::kHttps;
  // HOST[:PORT], a bucket, or an organization of the hub.
  std::string authority;
  // Decoded, and without the first slash. That of the hub begins with the model's name.
  std::string path;
  std::string revision;
  std::string query;
  // That of an https:// URL as it is to be sent, since a signature may be of its very spelling.
  std::string encoded_path;
};

// A source as it may be shown, stored and logged: a query can be a signature.
std::string ShownSource(const std::string& source);

// Percent-encodes all but letters, digits and "-._~". The second keeps slashes too.
std::string EncodeComponent(std::string_view text);
std::string EncodePath(std::string_view path);

}  // namespace gpumemd::server
