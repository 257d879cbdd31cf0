// gRPC speaks TLS for the client, but reports each failure of it as an unreachable server. These
// functions find the cause, with OpenSSL.

#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/core/credentials.h"
#include "common/base/address.h"

namespace gpumemd::internal {

using core::TlsSettings;

// The contents of the settings' files; empty where there is no file.
struct TlsFiles {
  std::string ca;
  std::string cert;
  std::string key;
};

// Fails unless each holds what it should, and the key is the certificate's.
absl::StatusOr<TlsFiles> ReadTlsFiles(const TlsSettings& settings);

// Tries one handshake with `address`, for at most 2 s. Fails with Reason::kUnauthenticated if that
// shows why a client with these settings, or without TLS, cannot connect.
absl::Status DiagnoseTls(const Address& address, const std::optional<TlsSettings>& settings);

}  // namespace gpumemd::internal
