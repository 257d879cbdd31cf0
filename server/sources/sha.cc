#include "server/sources/sha.h"

#include <openssl/evp.h>

#include <array>

#include "absl/strings/escaping.h"
#include "common/base/status.h"

namespace gpumemd::server {
namespace {

class ShaVerifier final : public format::Verifier {
 public:
  ShaVerifier(const EVP_MD* algorithm, std::string_view first, std::string expected = {})
      : expected_(std::move(expected)) {
    EVP_DigestInit_ex(state_.get(), algorithm, nullptr);
    EVP_DigestUpdate(state_.get(), first.data(), first.size());
  }

  void Update(Bytes bytes) override { EVP_DigestUpdate(state_.get(), bytes.data(), bytes.size()); }

  std::string FinishAsHex() {
    std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
    unsigned size = 0;
    EVP_DigestFinal_ex(state_.get(), digest.data(), &size);
    return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), size});
  }

  Status Finish() override {
    const std::string found = FinishAsHex();
    if (found == ToLower(expected_)) return OkStatus();
    return Error(Reason::kBadFile, "its bytes arrived with the checksum {}, and the hub has {}",
                 found, expected_);
  }

 private:
  const std::string expected_;
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> state_{EVP_MD_CTX_new(),
                                                                       EVP_MD_CTX_free};
};

}  // namespace

std::string Sha256Hex(std::string_view text) {
  return ShaVerifier(EVP_sha256(), text).FinishAsHex();
}

std::unique_ptr<format::Verifier> NewSha256Verifier(std::string expected) {
  return std::make_unique<ShaVerifier>(EVP_sha256(), "", std::move(expected));
}

std::unique_ptr<format::Verifier> NewGitBlobVerifier(std::string expected, std::uint64_t size) {
  return std::make_unique<ShaVerifier>(EVP_sha1(), Format("blob {}{}", size, '\0'),
                                       std::move(expected));
}

}  // namespace gpumemd::server
