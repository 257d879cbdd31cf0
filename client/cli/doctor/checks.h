// What doctor looks at. No check stops the others, and none needs a daemon to say something.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/commands.h"
#include "common/base/address.h"

namespace gpumemd::cli {

struct Finding {
  // A warning is about what works, but perhaps not as intended.
  enum class Level : std::uint8_t { kOk, kWarning, kProblem };

  static Finding Ok(std::string check, std::string text) {
    return {Level::kOk, std::move(check), std::move(text)};
  }
  static Finding Warning(std::string check, std::string text, std::string advice) {
    return {Level::kWarning, std::move(check), std::move(text), std::move(advice)};
  }
  static Finding Problem(std::string check, std::string text, std::string advice) {
    return {Level::kProblem, std::move(check), std::move(text), std::move(advice)};
  }

  Level level;
  std::string check;
  std::string text;
  std::string advice;
};

using Findings = std::vector<Finding>;

// Whether the gRPC socket takes connections.
bool CheckSocket(const std::string& path, Findings& findings);
// The token and the PEM files, by themselves.
void CheckCredentials(const ClientOptions& options, const Address& address, Findings& findings);
std::optional<Client> CheckDaemon(const Address& address, const ClientOptions& options,
                                  Findings& findings);
// These take the client if there is one.
void CheckGpus(const std::optional<Client>& client, bool is_local, Findings& findings);
void CheckMemlock(const std::optional<Client>& client, Findings& findings);
// Whether the daemon has left out a GPU, and whether each of the others runs its kernels.
void CheckDaemonGpus(const Client& client, Findings& findings);
void CheckMapping(const Client& client, const std::string& socket, Findings& findings);

struct LocalGpu {
  // Empty if the GPU does not answer.
  std::string uuid;
  // Whether only one process at a time can have a context on it.
  bool exclusive = false;
};

bool BuiltWithCuda();
// The GPUs that CUDA shows this process, by ordinal. Makes no context.
absl::StatusOr<std::vector<LocalGpu>> VisibleGpus();

}  // namespace gpumemd::cli
