#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "common/format/file.h"

namespace gpumemd::server {

// In hexadecimal, as are the arguments below.
std::string Sha256Hex(std::string_view text);

std::unique_ptr<format::Verifier> NewSha256Verifier(std::string expected);
// For the id that git gives a file of `size` bytes.
std::unique_ptr<format::Verifier> NewGitBlobVerifier(std::string expected, std::uint64_t size);

}  // namespace gpumemd::server
