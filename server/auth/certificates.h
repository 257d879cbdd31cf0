#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace gpumemd::server {

struct TlsOptions {
  // Paths of PEM files. TLS is off without the first two, and asks for no certificate without the
  // third.
  std::string cert;
  std::string key;
  std::string client_ca;
  // Lets in clients without a certificate too.
  bool client_optional = false;

  bool enabled() const { return !cert.empty(); }
  bool mutual() const { return !client_ca.empty(); }
  std::vector<std::string> paths() const;
};

// What TLS is served with, as PEM that is known to work. gRPC would find a mistake only during a
// handshake, and would not say which file has it.
struct Certificates {
  // `contents` are those of `options.paths()`.
  static absl::StatusOr<Certificates> Parse(const TlsOptions& options,
                                            const std::vector<std::string>& contents);

  std::string chain;
  std::string key;
  std::string client_ca;
  std::chrono::system_clock::time_point expiry;
};

}  // namespace gpumemd::server
