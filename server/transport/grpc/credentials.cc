// Both kinds need gRPC's C interface. The C++ one reloads certificates only by reading their files
// unchecked, and filters calls only under TLS.

#include "server/transport/grpc/credentials.h"

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#include <grpcpp/security/server_credentials.h>

#include <algorithm>
#include <span>
#include <type_traits>

#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

namespace gpumemd::server {
namespace {

// A template because the base class, abstract in gRPC 1.51, later gained a constructor argument.
template <typename Base = grpc::ServerCredentials>
class CoreCredentials final : public Base {
 public:
  // `state` is kept for the callbacks of `core`.
  CoreCredentials(grpc_server_credentials* core, std::shared_ptr<void> state)
    requires std::is_abstract_v<Base>
      : state_(std::move(state)), core_(core, grpc_server_credentials_release) {}
  CoreCredentials(grpc_server_credentials* core, std::shared_ptr<void> state)
      : Base(nullptr), state_(std::move(state)), core_(core, grpc_server_credentials_release) {}

 private:
  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>&) override {}
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    return grpc_server_add_http2_port(server, address.c_str(), core_.get());
  }

  const std::shared_ptr<void> state_;
  const std::shared_ptr<grpc_server_credentials> core_;
};

// gRPC calls Fetch before each handshake, on the thread that hands it the connection.
struct CertificateFetcher {
  static grpc_ssl_certificate_config_reload_status Fetch(
      void* state, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<CertificateFetcher*>(state);
    const auto latest = self.certificates.Get();
    if (std::exchange(self.in_use, latest) == latest) {
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    }
    const grpc_ssl_pem_key_cert_pair pair{latest->key.c_str(), latest->chain.c_str()};
    // gRPC 1.51 aborts without roots, even if it asks no client for a certificate.
    const std::string& roots = latest->client_ca.empty() ? latest->chain : latest->client_ca;
    *config = grpc_ssl_server_certificate_config_create(roots.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const Latest<Certificates>& certificates;
  std::shared_ptr<const Certificates> in_use;
};

grpc_ssl_client_certificate_request_type RequestType(const TlsOptions& options) {
  if (!options.mutual()) return GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE;
  return options.client_optional ? GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY
                                 : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
}

void AdmitOnlyHealthChecks(void*, grpc_auth_context*, const grpc_metadata* metadata,
                           std::size_t count, grpc_process_auth_metadata_done_cb done, void* call) {
  const bool is_check = std::ranges::any_of(std::span(metadata, count), [](const auto& entry) {
    return grpc_slice_str_cmp(entry.key, ":path") == 0 &&
           grpc_slice_str_cmp(entry.value, "/grpc.health.v1.Health/Check") == 0;
  });
  done(call, nullptr, 0, nullptr, 0, is_check ? GRPC_STATUS_OK : GRPC_STATUS_UNIMPLEMENTED,
       is_check ? nullptr : "this address serves only grpc.health.v1.Health/Check");
}

}  // namespace

std::shared_ptr<grpc::ServerCredentials> MakeTlsCredentials(
    const TlsOptions& options, const Latest<Certificates>& certificates) {
  const auto fetcher = std::make_shared<CertificateFetcher>(CertificateFetcher{certificates});
  grpc_server_credentials* core = grpc_ssl_server_credentials_create_with_options(
      grpc_ssl_server_credentials_create_options_using_config_fetcher(
          RequestType(options), CertificateFetcher::Fetch, fetcher.get()));
  return std::make_shared<CoreCredentials<>>(core, fetcher);
}

std::shared_ptr<grpc::ServerCredentials> MakeHealthOnlyCredentials() {
  grpc_server_credentials* core = grpc_insecure_server_credentials_create();
  grpc_server_credentials_set_auth_metadata_processor(core, {.process = AdmitOnlyHealthChecks});
  return std::make_shared<CoreCredentials<>>(core, nullptr);
}

}  // namespace gpumemd::server
