#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/auth/certificates.h"
#include "server/auth/latest.h"
#include "server/auth/tenants.h"
#include "server/auth/watched_files.h"
#include "server/dispatch/call_context.h"
#include "server/engine/engine.h"
#include "server/net/acceptor.h"
#include "server/net/unauthenticated_connections.h"

namespace gpumemd::server {

struct AuthOptions {
  TlsOptions tls;
  // Without one, every caller is the default tenant's admin.
  std::string tenants_file;
  // For the default tenant, and for those that name none.
  std::vector<std::string> model_roots;
  // For reaching other daemons. The token is for the default tenant, and for those that name none.
  std::string peer_ca;
  std::string peer_token_file;
  bool insecure = false;
};

// Decides who a caller is, from files that may change while the daemon runs.
class Authenticator {
 public:
  // `engine` is given the tenants' quotas, and must outlive this.
  static absl::StatusOr<std::unique_ptr<Authenticator>> Open(const AuthOptions& options,
                                                             Engine& engine);

  // These two are thread-safe. The second is null for a tenant that is unknown.
  absl::StatusOr<std::shared_ptr<const Principal>> Identify(const CallContext& context);
  std::shared_ptr<const Principal> FindTenant(const std::string& name) const;

  const AuthOptions& options() const { return options_; }
  // Holds nothing without TLS.
  const Latest<Certificates>& certificates() const { return certificates_; }
  // Some thread must poll these.
  const std::vector<std::unique_ptr<WatchedFiles>>& files() const { return files_; }
  UnauthenticatedConnections& unauthenticated() { return unauthenticated_; }

 private:
  explicit Authenticator(AuthOptions options);

  absl::Status SetTenants(const std::string& text, Engine& engine);

  const AuthOptions options_;
  const std::shared_ptr<const Principal> everyone_;
  Latest<Certificates> certificates_;
  Latest<Tenants> tenants_;
  std::vector<std::unique_ptr<WatchedFiles>> files_;
  UnauthenticatedConnections unauthenticated_{UnprovenConnectionLimit()};
};

}  // namespace gpumemd::server
