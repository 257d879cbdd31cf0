#include "tests/conformance/certificates.h"

#include <fmt/format.h>
#include <openssl/pem.h>
#include <openssl/sha.h>
#include <openssl/x509v3.h>

#include <array>

namespace gpumemd {

// A key, and a certificate for it.
struct Authority::Keys {
  // Without an issuer it signs itself, as an authority.
  Keys(const std::string& name, std::chrono::seconds life, const Keys* issuer) {
    X509_set_version(cert.get(), X509_VERSION_3);
    ASN1_INTEGER_set(X509_get_serialNumber(cert.get()), 1);
    X509_gmtime_adj(X509_getm_notBefore(cert.get()), -7 * 24 * 3600L);
    X509_gmtime_adj(X509_getm_notAfter(cert.get()), life.count());
    X509_set_pubkey(cert.get(), key.get());
    X509_NAME_add_entry_by_txt(X509_get_subject_name(cert.get()), "CN", MBSTRING_ASC,
                               reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0);
    X509_EXTENSION* extension =
        issuer != nullptr
            ? X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name, ("DNS:" + name).c_str())
            : X509V3_EXT_conf_nid(nullptr, nullptr, NID_basic_constraints, "critical,CA:TRUE");
    X509_add_ext(cert.get(), extension, -1);
    X509_EXTENSION_free(extension);
    const Keys& signer = issuer != nullptr ? *issuer : *this;
    X509_set_issuer_name(cert.get(), X509_get_subject_name(signer.cert.get()));
    EXPECT_GT(X509_sign(cert.get(), signer.key.get(), EVP_sha256()), 0);
  }

  Identity Save(const std::string& stem) const {
    Identity files{stem + ".crt", stem + ".key"};
    using File = std::unique_ptr<BIO, decltype(&BIO_free)>;
    PEM_write_bio_X509(File(BIO_new_file(files.cert.c_str(), "w"), BIO_free).get(), cert.get());
    PEM_write_bio_PrivateKey(File(BIO_new_file(files.key.c_str(), "w"), BIO_free).get(), key.get(),
                             nullptr, nullptr, 0, nullptr, nullptr);
    return files;
  }

  std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key{EVP_EC_gen("P-256"), EVP_PKEY_free};
  std::unique_ptr<X509, decltype(&X509_free)> cert{X509_new(), X509_free};
};

Authority::Authority()
    : keys_(std::make_unique<Keys>(std::filesystem::path(folder_.path()).filename(),
                                   std::chrono::hours(24), nullptr)),
      own_(keys_->Save(folder_.PathOf("authority"))) {}

Authority::~Authority() = default;

Identity Authority::Issue(const std::string& name, std::chrono::hours life) const {
  return Keys(name, life, keys_.get()).Save(folder_.PathOf(name));
}

std::string Sha256(const std::string& text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace gpumemd
