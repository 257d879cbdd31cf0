// gpumemctl's commands. Each prints its own result, as a table or as JSON.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gpumemd/client.h"

namespace gpumemd::cli {

struct Context {
  Client client;
  bool json;
};

absl::Status Devices(const Context& context);
absl::Status Status(const Context& context);
absl::Status List(const Context& context, const std::string& prefix);
absl::Status Show(const Context& context, const std::string& name);
// Fails unless the daemon is serving.
absl::Status Health(const std::string& address, const ClientOptions& options, bool json);

// A `file` of "-" is standard input or output.
struct PutArguments {
  std::string name;
  std::string file;
  std::string device;
  std::optional<std::uint64_t> expected_version;
};
absl::Status Put(const Context& context, const PutArguments& arguments);
absl::Status Get(const Context& context, const std::string& name, const std::string& file);
absl::Status Remove(const Context& context, const std::string& name,
                    std::optional<std::uint64_t> expected_version);

struct BenchArguments {
  std::uint64_t size;
  std::string device;
  int runs = 5;
  std::vector<std::string> parts = {"transfers", "sizes", "pinned", "device", "calls", "batches"};
};
absl::Status Bench(const Context& context, const BenchArguments& arguments);

}  // namespace gpumemd::cli
