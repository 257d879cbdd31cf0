#include "server/rpc/access.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/server_context.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/status.h"
#include "server/rpc/tenants_file.h"

namespace gpumemd::server {
namespace {

using Identity = absl::StatusOr<std::shared_ptr<const Principal>>;

Identity ByToken(const Tenants& tenants, absl::string_view header) {
  constexpr absl::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(header, kScheme)) {
    return Error(Reason::kUnauthenticated, R"(the metadata authorization is not "Bearer TOKEN")");
  }
  const absl::string_view token = absl::StripAsciiWhitespace(header.substr(kScheme.size()));
  if (auto principal = tenants.FindToken({token.data(), token.size()})) return principal;
  return Error(Reason::kUnauthenticated, "the token is not in the daemon's tenants file");
}

// TLS has verified the certificate, if there is one.
Identity ByCertificate(const Tenants& tenants, const grpc::AuthContext* connection) {
  std::string_view name;
  if (connection != nullptr) {
    for (const char* kind : {GRPC_X509_SAN_PROPERTY_NAME, GRPC_X509_CN_PROPERTY_NAME}) {
      for (const grpc::string_ref& value : connection->FindPropertyValues(kind)) {
        name = {value.data(), value.size()};
        if (auto principal = tenants.FindCertificate(name)) return principal;
      }
    }
  }
  if (name.empty()) {
    return Error(Reason::kUnauthenticated, "the daemon needs a token or a client certificate");
  }
  return Error(
      Reason::kUnauthenticated,
      "the call has no token, and the certificate of {} is not in the daemon's tenants file",
      Quote(name));
}

Identity ByCredentials(const Tenants& tenants, const grpc::ServerContext& context) {
  const auto& metadata = context.client_metadata();
  const auto header = metadata.find("authorization");
  if (header == metadata.end()) return ByCertificate(tenants, context.auth_context().get());
  return ByToken(tenants, {header->second.data(), header->second.size()});
}

}  // namespace

absl::StatusOr<std::unique_ptr<Access>> Access::Open(const AccessOptions& options, Engine& engine) {
  std::unique_ptr<Access> access(new Access(options));
  Access& self = *access;
  if (options.tls.enabled()) {
    const auto apply = [&self](const WatchedFiles::Contents& contents) -> absl::Status {
      ASSIGN_OR_RETURN(Certificates parsed, Certificates::Parse(self.options_.tls, contents));
      self.certificates_.Set(std::move(parsed));
      return absl::OkStatus();
    };
    ASSIGN_OR_RETURN(self.files_.emplace_back(),
                     WatchedFiles::Open("certificates", options.tls.paths(), apply));
  }
  if (!options.tenants_file.empty()) {
    const auto apply = [&self, &engine](const WatchedFiles::Contents& contents) {
      return Annotate(self.SetTenants(contents.front(), engine), self.options_.tenants_file);
    };
    ASSIGN_OR_RETURN(self.files_.emplace_back(),
                     WatchedFiles::Open("tenants", {options.tenants_file}, apply));
  }
  return access;
}

Access::Access(AccessOptions options)
    : options_(std::move(options)),
      everyone_(std::make_shared<Principal>(Principal{.model_roots = options_.model_roots})) {}

absl::Status Access::SetTenants(const std::string& text, Engine& engine) {
  ASSIGN_OR_RETURN(TenantsFile file, ParseTenantsFile(text, options_.model_roots));
  // In this order, no new tenant is ever without its quota.
  RETURN_IF_ERROR(engine.SetQuotas(file.quotas));
  tenants_.Set(std::move(file.tenants));
  return absl::OkStatus();
}

Identity Access::Identify(const grpc::ServerContext& context) {
  Identity identity =
      options_.tenants_file.empty() ? everyone_ : ByCredentials(*tenants_.Get(), context);
  if (identity.ok() && !strangers_.empty()) strangers_.Admit(context.peer());
  return identity;
}

}  // namespace gpumemd::server
