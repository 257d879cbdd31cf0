// A client's credentials, from its options and the environment. No error shows a secret.

#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/tls.h"
#include "common/address.h"
#include "gpumemd/client.h"

namespace gpumemd::internal {

// None if the connection is to be plain.
absl::StatusOr<std::optional<TlsSettings>> TlsSettingsFor(const Address& address,
                                                          const ClientOptions& options);

// Thread-safe.
class BearerToken {
 public:
  // Null if there is no token. Refuses one that others on the network could read.
  static absl::StatusOr<std::unique_ptr<BearerToken>> For(const Address& address, bool tls,
                                                          const ClientOptions& options);

  // While its file is missing or unfit, as it may be when it is replaced, the last good one.
  std::string Get();

 private:
  BearerToken(std::string token, std::filesystem::path file)
      : file_(std::move(file)), token_(std::move(token)) {}

  const std::filesystem::path file_;  // Empty unless it is one that can be read again.

  std::mutex mutex_;  // Guards what follows.
  std::string token_;
  // When the file that `token_` is from was written, if long enough ago to tell it from the next.
  std::optional<std::filesystem::file_time_type> written_;
};

}  // namespace gpumemd::internal
