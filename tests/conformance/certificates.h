#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "tests/support/scratch_folder.h"

namespace gpumemd {

// The paths of two PEM files.
struct Identity {
  std::string cert;
  std::string key;
};

// A new certificate authority. Its files go with it.
class Authority {
 public:
  Authority();
  ~Authority();

  const std::string& cert() const { return own_.cert; }
  // `name` is the common name and the one DNS name. Issuing it again replaces the files.
  Identity Issue(const std::string& name, std::chrono::hours life = std::chrono::hours(24)) const;

 private:
  struct Keys;

  const ScratchFolder folder_;
  const std::unique_ptr<const Keys> keys_;
  const Identity own_;
};

// In hexadecimal.
std::string Sha256(const std::string& text);

}  // namespace gpumemd
