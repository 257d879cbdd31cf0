#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/rpc/certificates.h"
#include "server/rpc/latest.h"
#include "server/rpc/strangers.h"
#include "server/rpc/tenants.h"
#include "server/rpc/watched_files.h"
#include "server/transfer/engine.h"

namespace grpc {
class ServerContext;
}

namespace gpumemd::server {

struct AccessOptions {
  TlsOptions tls;
  // Without one, every caller is the default tenant's admin.
  std::string tenants_file;
  // For the default tenant, and for those that name none.
  std::vector<std::string> model_roots;
};

// Decides who a caller is, from files that may change while the daemon runs.
class Access {
 public:
  // `engine` is given the tenants' quotas, and must outlive this.
  static absl::StatusOr<std::unique_ptr<Access>> Open(const AccessOptions& options, Engine& engine);

  // Thread-safe.
  absl::StatusOr<std::shared_ptr<const Principal>> Identify(const grpc::ServerContext& context);

  const AccessOptions& options() const { return options_; }
  // Holds nothing without TLS.
  const Latest<Certificates>& certificates() const { return certificates_; }
  // Some thread must poll these.
  const std::vector<std::unique_ptr<WatchedFiles>>& files() const { return files_; }
  Strangers& strangers() { return strangers_; }

 private:
  explicit Access(AccessOptions options);

  absl::Status SetTenants(const std::string& text, Engine& engine);

  const AccessOptions options_;
  const std::shared_ptr<const Principal> everyone_;
  Latest<Certificates> certificates_;
  Latest<Tenants> tenants_;
  std::vector<std::unique_ptr<WatchedFiles>> files_;
  Strangers strangers_{UnprovenConnectionLimit()};
};

}  // namespace gpumemd::server
