#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>

#include "server/tenancy/principal.h"

namespace gpumemd::server {

using Sha256 = std::array<unsigned char, 32>;

Sha256 Sha256Of(std::string_view text);

// Whom each credential stands for. Its const methods are thread-safe.
class Tenants {
 public:
  // Both return false if the credential is there already.
  bool AddToken(const Sha256& digest, std::shared_ptr<const Principal> principal);
  bool AddCertificate(std::string name, std::shared_ptr<const Principal> principal);

  void AddName(const Principal& principal) {
    names_[principal.tenant] = std::make_shared<Principal>(principal);
  }

  // These return null for one that is unknown. How long the first takes says nothing of any token.
  std::shared_ptr<const Principal> FindToken(std::string_view token) const;
  std::shared_ptr<const Principal> FindCertificate(std::string_view name) const;
  std::shared_ptr<const Principal> FindName(const std::string& tenant) const;

 private:
  struct Hash {
    std::size_t operator()(const Sha256& digest) const;
  };
  struct ConstantTimeEqual {
    bool operator()(const Sha256& a, const Sha256& b) const;
  };

  std::unordered_map<Sha256, std::shared_ptr<const Principal>, Hash, ConstantTimeEqual> tokens_;
  std::map<std::string, std::shared_ptr<const Principal>, std::less<>> certificates_;
  std::map<std::string, std::shared_ptr<const Principal>> names_;
};

}  // namespace gpumemd::server
