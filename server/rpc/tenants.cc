#include "server/rpc/tenants.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>

#include <cstdlib>
#include <cstring>

namespace gpumemd::server {

Sha256 Sha256Of(std::string_view text) {
  // Looking the algorithm up costs more than hashing a token.
  static const EVP_MD* const algorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  Sha256 digest{};
  // Going on with a wrong digest could let anyone in.
  if (EVP_Digest(text.data(), text.size(), digest.data(), nullptr, algorithm, nullptr) != 1) {
    std::abort();
  }
  return digest;
}

bool Tenants::AddToken(const Sha256& digest, std::shared_ptr<const Principal> principal) {
  return tokens_.emplace(digest, std::move(principal)).second;
}

bool Tenants::AddCertificate(std::string name, std::shared_ptr<const Principal> principal) {
  return certificates_.emplace(std::move(name), std::move(principal)).second;
}

std::shared_ptr<const Principal> Tenants::FindToken(std::string_view token) const {
  const auto found = tokens_.find(Sha256Of(token));
  return found == tokens_.end() ? nullptr : found->second;
}

std::shared_ptr<const Principal> Tenants::FindCertificate(std::string_view name) const {
  const auto found = certificates_.find(name);
  return found == certificates_.end() ? nullptr : found->second;
}

std::size_t Tenants::Hash::operator()(const Sha256& digest) const {
  std::size_t hash = 0;
  std::memcpy(&hash, digest.data(), sizeof hash);
  return hash;
}

bool Tenants::ConstantTimeEqual::operator()(const Sha256& a, const Sha256& b) const {
  return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace gpumemd::server
