#include "client/core/credentials.h"

#include <algorithm>

#include "common/base/environment.h"
#include "common/base/small_file.h"
#include "common/base/status.h"

namespace gpumemd::core {
namespace {

namespace fs = std::filesystem;

std::string TextOrEnvironment(const std::optional<std::string>& value, const char* variable) {
  return value ? *value : OrEnvironment({}, variable);
}

StatusOr<bool> FlagOrEnvironment(std::optional<bool> value, const char* variable) {
  if (value) return *value;
  const std::string text = ToLower(OrEnvironment({}, variable));
  for (const char* word : {"1", "true", "t", "yes", "y", "on"}) {
    if (text == word) return true;
  }
  for (const char* word : {"", "0", "false", "f", "no", "n", "off"}) {
    if (text == word) return false;
  }
  return Error(Reason::kInvalidArgument, "{} must be 1 or 0", variable);
}

// Keeps its meaning if the program changes its directory.
std::string Absolute(const std::string& path) {
  std::error_code error;
  const fs::path absolute = fs::absolute(path, error);
  return error ? path : absolute.string();
}

}  // namespace

StatusOr<std::optional<TlsSettings>> TlsSettingsFor(const Address& address,
                                                    const CredentialOptions& options) {
  if (address.is_unix()) return std::nullopt;
  if (options.tls == false) {
    if (options.ca.value_or("").empty() && options.cert.value_or("").empty()) return std::nullopt;
    return Error(Reason::kInvalidArgument, "ca and cert need TLS, which is turned off");
  }
  TlsSettings settings{
      .ca = TextOrEnvironment(options.ca, "GPUMEMD_CA"),
      .cert = TextOrEnvironment(options.cert, "GPUMEMD_CERT"),
      .key = TextOrEnvironment(options.key, "GPUMEMD_KEY"),
      .server_name = TextOrEnvironment(options.server_name, "GPUMEMD_SERVER_NAME")};
  if (settings.cert.empty() != settings.key.empty()) {
    return Error(Reason::kInvalidArgument, "a client certificate needs both cert and key");
  }
  ASSIGN_OR_RETURN(const bool asked, FlagOrEnvironment(options.tls, "GPUMEMD_TLS"));
  if (!asked && settings.ca.empty() && settings.cert.empty()) return std::nullopt;
  for (std::string* path : {&settings.ca, &settings.cert, &settings.key}) {
    if (path->find("-----BEGIN") != std::string::npos) {
      return Error(Reason::kInvalidArgument, "ca, cert and key are paths, not PEM text");
    }
    *path = Absolute(*path);
  }
  if (settings.server_name.empty()) settings.server_name = address.host();
  return settings;
}

StatusOr<std::unique_ptr<BearerToken>> BearerToken::For(const Address& address, bool tls,
                                                        const CredentialOptions& options) {
  std::string token = options.token.value_or("");
  std::string file = options.token_file.value_or("");
  if (!options.token && !options.token_file) {
    token = OrEnvironment({}, "GPUMEMD_TOKEN");
    file = OrEnvironment({}, "GPUMEMD_TOKEN_FILE");
  }
  if (token.empty() && file.empty()) return nullptr;
  if (!token.empty() && !file.empty()) {
    return Error(Reason::kInvalidArgument, "both a token and a token file are set; choose one");
  }
  ASSIGN_OR_RETURN(const bool plaintext,
                   FlagOrEnvironment(options.plaintext_token, "GPUMEMD_PLAINTEXT_TOKEN"));
  if (!address.is_unix() && !tls && !plaintext && !address.is_loopback()) {
    return Error(Reason::kInvalidArgument,
                 "the token would travel to {} unencrypted; use TLS (ca or tls; GPUMEMD_CA or "
                 "GPUMEMD_TLS=1), or allow it (plaintext_token; GPUMEMD_PLAINTEXT_TOKEN=1)",
                 address.ToString());
  }
  ASSIGN_OR_RETURN(token, file.empty() ? CleanToken(token, "the token") : ReadToken(file));
  std::error_code ignored;
  const bool rereadable = fs::is_regular_file(file, ignored);  // Not a pipe.
  return std::unique_ptr<BearerToken>(
      new BearerToken(std::move(token), rereadable ? Absolute(file) : ""));
}

std::string BearerToken::Get() {
  const std::lock_guard lock(mutex_);
  if (file_.empty()) return token_;
  std::error_code error;
  const fs::file_time_type written = fs::last_write_time(file_, error);
  if (error || written == written_) return token_;
  // Files' clocks tick coarsely: a write just after this read could carry the same time.
  const bool settled = fs::file_time_type::clock::now() - written > std::chrono::seconds(2);
  if (auto token = ReadToken(file_); token.ok()) {
    token_ = *std::move(token);
    written_ = settled ? std::optional(written) : std::nullopt;
  }
  return token_;
}

}  // namespace gpumemd::core
