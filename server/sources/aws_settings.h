// Where S3 is and who the daemon is there, as AWS's own tools would find out.

#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <string>

#include "server/sources/http_session.h"

namespace gpumemd::server {

// Thread-safe.
class AwsSettings {
 public:
  struct Keys {
    std::string id;  // Empty for anonymous requests.
    std::string secret;
    std::string session_token;
  };

  // Reads the environment and the profile's files. `session` must outlive the result.
  static absl::StatusOr<std::unique_ptr<AwsSettings>> Read(HttpSession& session);

  std::string region() const;
  // For "S3" or "STS", without a slash at the end. Empty unless it is another than AWS's.
  std::string EndpointOf(const std::string& service) const;
  std::string ca_file() const { return Setting("AWS_CA_BUNDLE", "ca_bundle"); }

  // The keys to sign with. Those of a web identity are renewed before they expire.
  absl::StatusOr<Keys> CurrentKeys();

 private:
  using Profile = std::map<std::string, std::string>;

  AwsSettings(HttpSession& session, Profile profile)
      : session_(session), profile_(std::move(profile)) {}

  std::string InProfile(const std::string& key) const;
  std::string Setting(const char* variable, const std::string& key) const;
  absl::StatusOr<Keys> FindKeys();
  absl::StatusOr<Keys> AssumeRole(const std::string& role, const std::string& token_file);

  HttpSession& session_;
  const Profile profile_;

  std::mutex mutex_;  // Guards what follows.
  Keys keys_;
  std::chrono::steady_clock::time_point renewal_due_ = std::chrono::steady_clock::time_point::min();
};

// "s3.eu-west-1.amazonaws.com"
std::string AwsHost(const std::string& service, const std::string& region);
bool IsAwsRegion(std::string_view text);

// The code and the message in an error's XML. The rest can repeat a request's credentials.
struct AwsError {
  static AwsError Parse(const std::string& body);
  std::string ToString() const { return message.empty() ? code : code + ": " + message; }

  std::string code;
  std::string message;
  std::string region;  // Where the request should have gone.
};

}  // namespace gpumemd::server
