// Another process that holds a turn, so that a test can kill it.

#pragma once

#include <sys/types.h>

#include <string>

namespace gpumemd {

class Claimant {
 public:
  // The first argument that makes this program run Main, and no tests.
  static constexpr const char* kFlag = "--claim";
  static int Main(const char* address, const char* name);

  // Returns once it has the turn, and has allocated memory for the bundle.
  Claimant(const std::string& address, const std::string& name);
  Claimant(const Claimant&) = delete;
  Claimant& operator=(const Claimant&) = delete;
  // Kills it.
  ~Claimant();

 private:
  pid_t pid_;
};

}  // namespace gpumemd
