#include "server/auth/certificates.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <ctime>
#include <memory>

#include "common/status.h"

namespace gpumemd::server {
namespace {

template <typename T, auto Free>
using Owner = std::unique_ptr<T, decltype([](T* object) { Free(object); })>;
using Certificate = Owner<X509, X509_free>;

auto Reader(const std::string& text) {
  return Owner<BIO, BIO_free>(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

// Without this, OpenSSL would ask at the terminal.
int NoPassword(char*, int, int, void*) { return -1; }

std::string TakeOpenSslError() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "unknown error";
}

// At least one.
absl::StatusOr<std::vector<Certificate>> ReadCertificates(const std::string& path,
                                                          const std::string& pem) {
  std::vector<Certificate> certificates;
  const auto reader = Reader(pem);
  while (Certificate next{PEM_read_bio_X509_AUX(reader.get(), nullptr, NoPassword, nullptr)}) {
    certificates.push_back(std::move(next));
  }
  const bool at_end = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  const std::string reason = TakeOpenSslError();
  // OpenSSL skips a first line of a certificate that is itself cut short.
  const std::size_t last = pem.rfind("\n-");
  const bool last_is_open = last != std::string::npos && pem.compare(last, 9, "\n-----END") != 0;
  if (!at_end || last_is_open) {
    return Error(Reason::kBadFile, "{} is damaged or cut short: {}", path, reason);
  }
  if (certificates.empty()) return Error(Reason::kBadFile, "{} holds no PEM certificate", path);
  return certificates;
}

std::chrono::system_clock::time_point ExpiryOf(const X509& certificate) {
  std::tm time{};
  ASN1_TIME_to_tm(X509_get0_notAfter(&certificate), &time);
  // The clock ends in 2262, and a certificate that never expires says 9999.
  time.tm_year = std::min(time.tm_year, 2261 - 1900);
  return std::chrono::system_clock::from_time_t(::timegm(&time));
}

}  // namespace

std::vector<std::string> TlsOptions::paths() const {
  if (mutual()) return {cert, key, client_ca};
  return {cert, key};
}

absl::StatusOr<Certificates> Certificates::Parse(const TlsOptions& options,
                                                 const std::vector<std::string>& contents) {
  Certificates result{.chain = contents.at(0), .key = contents.at(1)};
  ASSIGN_OR_RETURN(const auto chain, ReadCertificates(options.cert, result.chain));
  result.expiry = ExpiryOf(*chain.front());
  if (result.expiry < std::chrono::system_clock::now()) {
    return Error(Reason::kBadFile, "the certificate in {} has expired", options.cert);
  }

  const Owner<EVP_PKEY, EVP_PKEY_free> key(
      PEM_read_bio_PrivateKey(Reader(result.key).get(), nullptr, NoPassword, nullptr));
  if (!key) {
    return Error(Reason::kBadFile, "{} holds no whole, unencrypted PEM private key: {}",
                 options.key, TakeOpenSslError());
  }
  // A context also applies the system's policy, as on the sizes of keys.
  const Owner<SSL_CTX, SSL_CTX_free> context(SSL_CTX_new(TLS_server_method()));
  if (X509_check_private_key(chain.front().get(), key.get()) != 1 ||
      SSL_CTX_use_certificate(context.get(), chain.front().get()) != 1) {
    return Error(Reason::kBadFile, "the certificate in {} cannot be used with the key in {}: {}",
                 options.cert, options.key, TakeOpenSslError());
  }

  if (options.mutual()) {
    result.client_ca = contents.at(2);
    RETURN_IF_ERROR(ReadCertificates(options.client_ca, result.client_ca));
  }
  return result;
}

}  // namespace gpumemd::server
