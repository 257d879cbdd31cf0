#include "server/auth/tenants.h"

// OpenSSL's newer interface allocates and takes locks for each digest: microseconds on every call.
#define OPENSSL_SUPPRESS_DEPRECATED

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <cstring>

namespace gpumemd::server {

Sha256 Sha256Of(std::string_view text) {
  SHA256_CTX state;
  SHA256_Init(&state);
  SHA256_Update(&state, text.data(), text.size());
  Sha256 digest{};
  SHA256_Final(digest.data(), &state);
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

std::shared_ptr<const Principal> Tenants::FindName(const std::string& tenant) const {
  const auto found = names_.find(tenant);
  return found == names_.end() ? nullptr : found->second;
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
