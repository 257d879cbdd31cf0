#include "server/auth/authenticator.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/base/metadata.h"
#include "common/status.h"
#include "server/auth/tenants_file.h"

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

Identity ByCertificate(const Tenants& tenants, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (auto principal = tenants.FindCertificate(name)) return principal;
  }
  if (names.empty()) {
    return Error(Reason::kUnauthenticated, "the daemon needs a token or a client certificate");
  }
  return Error(
      Reason::kUnauthenticated,
      "the call has no token, and the certificate of {} is not in the daemon's tenants file",
      Quote(names.back()));
}

Identity ByCredentials(const Tenants& tenants, const CallContext& context) {
  const auto header = context.Metadata(kAuthorizationKey);
  if (!header) return ByCertificate(tenants, context.CertificateNames());
  return ByToken(tenants, {header->data(), header->size()});
}

}  // namespace

absl::StatusOr<std::unique_ptr<Authenticator>> Authenticator::Open(const AuthOptions& options,
                                                                   Engine& engine) {
  std::unique_ptr<Authenticator> authenticator(new Authenticator(options));
  Authenticator& self = *authenticator;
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
  return authenticator;
}

Authenticator::Authenticator(AuthOptions options)
    : options_(std::move(options)),
      everyone_(std::make_shared<Principal>(Principal{
          .model_roots = options_.model_roots, .peer_token_file = options_.peer_token_file})) {}

absl::Status Authenticator::SetTenants(const std::string& text, Engine& engine) {
  ASSIGN_OR_RETURN(TenantsFile file, ParseTenantsFile(text, *everyone_));
  // In this order, no new tenant is ever without its quota.
  RETURN_IF_ERROR(engine.SetQuotas(file.quotas));
  tenants_.Set(std::move(file.tenants));
  return absl::OkStatus();
}

Identity Authenticator::Identify(const CallContext& context) {
  Identity identity =
      options_.tenants_file.empty() ? everyone_ : ByCredentials(*tenants_.Get(), context);
  if (identity.ok() && !unauthenticated_.empty())
    unauthenticated_.Admit(TcpPeer::Parse(context.Peer()));
  return identity;
}

std::shared_ptr<const Principal> Authenticator::FindTenant(const std::string& name) const {
  if (!options_.tenants_file.empty()) return tenants_.Get()->FindName(name);
  return name == everyone_->tenant ? everyone_ : nullptr;
}

}  // namespace gpumemd::server
