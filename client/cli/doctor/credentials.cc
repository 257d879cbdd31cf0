// The files that hold credentials. A failed handshake rarely says which of them is at fault.

#include <openssl/pem.h>
#include <openssl/x509.h>
#include <sys/stat.h>

#include <memory>

#include "client/cli/doctor/checks.h"
#include "common/base/environment.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

constexpr int kWarningDays = 14;

template <typename T, auto Free>
using Owned = std::unique_ptr<T, decltype([](T* object) { Free(object); })>;
using Stream = Owned<BIO, BIO_free>;
using Certificate = Owned<X509, X509_free>;
using Key = Owned<EVP_PKEY, EVP_PKEY_free>;

// Null after reporting why.
Stream Open(const char* check, const char* flag, const std::string& path, Findings& findings) {
  if (::access(path.c_str(), R_OK) == 0) return Stream(BIO_new_file(path.c_str(), "r"));
  const absl::Status status = SystemError("cannot read " + path);
  findings.push_back(Finding::Problem(
      check, MessageOf(status), fmt::format("Correct {}, or let this user read the file.", flag)));
  return nullptr;
}

void CheckPrivate(const char* check, const std::string& path, Findings& findings) {
  struct stat info{};
  if (::stat(path.c_str(), &info) != 0 || (info.st_mode & S_IROTH) == 0) return;
  findings.push_back(
      Finding::Warning(check, "every user may read the secret in " + path, "chmod o-r " + path));
}

int DaysUntil(const ASN1_TIME* time) {
  int days = 0;
  int seconds = 0;
  ASN1_TIME_diff(&days, &seconds, nullptr, time);
  return days;
}

Finding JudgeDates(const X509& certificate, const std::string& path) {
  if (X509_cmp_current_time(X509_get0_notBefore(&certificate)) > 0) {
    return Finding::Problem("tls", path + " is not valid yet", "Check this host's clock.");
  }
  const ASN1_TIME* end = X509_get0_notAfter(&certificate);
  if (X509_cmp_current_time(end) < 0) {
    return Finding::Problem("tls", fmt::format("{} expired {} day(s) ago", path, -DaysUntil(end)),
                            "Renew the certificate.");
  }
  const std::string text = fmt::format("{} is valid for {} more day(s)", path, DaysUntil(end));
  return DaysUntil(end) < kWarningDays ? Finding::Warning("tls", text, "Renew the certificate.")
                                       : Finding::Ok("tls", text);
}

// Empty after reporting why.
std::vector<Certificate> ReadCertificates(const char* flag, const std::string& path,
                                          Findings& findings) {
  std::vector<Certificate> certificates;
  const Stream file = Open("tls", flag, path, findings);
  if (!file) return certificates;
  while (X509* next = PEM_read_bio_X509(file.get(), nullptr, nullptr, nullptr)) {
    certificates.emplace_back(next);
  }
  if (certificates.empty()) {
    findings.push_back(Finding::Problem(
        "tls", path + " holds no certificate",
        fmt::format("Give {} a PEM file, which has a line with BEGIN CERTIFICATE.", flag)));
  }
  return certificates;
}

void CheckAuthorities(const std::string& path, Findings& findings) {
  const auto authorities = ReadCertificates("--ca", path, findings);
  if (authorities.size() == 1) findings.push_back(JudgeDates(*authorities.front(), path));
  if (authorities.size() > 1) {  // Of many, some have always expired.
    findings.push_back(
        Finding::Ok("tls", fmt::format("{} holds {} authorities", path, authorities.size())));
  }
}

void CheckIdentity(const std::string& cert, const std::string& key_path, Findings& findings) {
  if (cert.empty() || key_path.empty()) {
    findings.push_back(Finding::Problem("tls", "a certificate and its key go together",
                                        "Give both --cert and --key, or neither."));
    return;
  }
  const auto chain = ReadCertificates("--cert", cert, findings);
  if (!chain.empty()) findings.push_back(JudgeDates(*chain.front(), cert));
  const Stream file = Open("tls", "--key", key_path, findings);
  if (!file) return;
  CheckPrivate("tls", key_path, findings);
  const auto no_password = [](char*, int, int, void*) { return -1; };
  const Key key(PEM_read_bio_PrivateKey(file.get(), nullptr, no_password, nullptr));
  if (!key) {
    findings.push_back(Finding::Problem("tls", key_path + " holds no private key that can be read",
                                        "Give --key a PEM file without a password."));
  } else if (!chain.empty() && X509_check_private_key(chain.front().get(), key.get()) != 1) {
    findings.push_back(Finding::Problem("tls",
                                        fmt::format("{} is not the key of {}", key_path, cert),
                                        "Give --key the key that the certificate was made for."));
  }
}

}  // namespace

void CheckCredentials(const ClientOptions& options, const Address& address, Findings& findings) {
  const std::string token_file = OrEnvironment(options.token_file, "GPUMEMD_TOKEN_FILE");
  if (options.token.empty() && !token_file.empty() &&
      Open("credentials", "--token-file", token_file, findings)) {
    CheckPrivate("credentials", token_file, findings);
  }
  if (address.is_unix()) return;  // It never uses TLS.
  const std::string ca = OrEnvironment(options.ca, "GPUMEMD_CA");
  const std::string cert = OrEnvironment(options.cert, "GPUMEMD_CERT");
  const std::string key = OrEnvironment(options.key, "GPUMEMD_KEY");
  if (!ca.empty()) CheckAuthorities(ca, findings);
  if (!cert.empty() || !key.empty()) CheckIdentity(cert, key, findings);
}

}  // namespace gpumemd::cli
