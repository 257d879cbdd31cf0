// A client's credentials, from its options and the environment. No error shows a secret.

#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "common/base/address.h"
#include "common/base/status.h"

namespace gpumemd::core {

// ClientOptions documents these. One that is not set comes from the environment.
struct CredentialOptions {
  std::optional<std::string> token;
  std::optional<std::string> token_file;
  std::optional<bool> tls;
  std::optional<std::string> ca;
  std::optional<std::string> cert;
  std::optional<std::string> key;
  std::optional<std::string> server_name;
  std::optional<bool> plaintext_token;
};

// The paths are absolute, or empty. The name is never empty.
struct TlsSettings {
  std::string ca;
  std::string cert;
  std::string key;
  std::string server_name;
};

// None if the connection is to be plain.
StatusOr<std::optional<TlsSettings>> TlsSettingsFor(const Address& address,
                                                    const CredentialOptions& options);

// Thread-safe.
class BearerToken {
 public:
  // Null if there is no token. Refuses one that others on the network could read.
  static StatusOr<std::unique_ptr<BearerToken>> For(const Address& address, bool tls,
                                                    const CredentialOptions& options);

  // Returns the token, read again if its file has changed. While the file is missing or invalid, as
  // during its replacement, this is the last good token.
  std::string Get();

 private:
  BearerToken(std::string token, std::filesystem::path file)
      : file_(std::move(file)), token_(std::move(token)) {}

  const std::filesystem::path file_;  // Empty unless it is one that can be read again.

  std::mutex mutex_;  // Guards what follows.
  std::string token_;
  // The modification time of the file that `token_` came from. Empty if it was so recent that
  // another write could have the same time.
  std::optional<std::filesystem::file_time_type> written_;
};

}  // namespace gpumemd::core
