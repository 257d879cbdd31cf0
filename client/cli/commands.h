// gpumemctl's commands. Each prints its own result, as a table or as JSON.

#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gpumemd/client.h"

namespace gpumemd::cli {

// What the options before a command say.
struct Target {
  std::string address;
  ClientOptions options;
  bool json = false;
};

struct Context {
  Client client;
  std::string label;  // Of the client's lease.
  bool json;
};

// These two need no lease. Each fails unless all is well; with `wait`, only after the timeout.
absl::Status Health(const Target& target, bool wait);
absl::Status Doctor(const Target& target);

// For completion: those of the daemon that the environment names, or none if it does not answer.
std::vector<std::string> BundleNames();

// If `status` says that there is no bundle `name`, adds the names that contain it.
absl::Status SuggestNames(const Context& context, const absl::Status& status,
                          const std::string& name);

absl::Status Devices(const Context& context);
absl::Status List(const Context& context, const std::string& prefix, bool only_names);
absl::Status Show(const Context& context, const std::string& name, bool all);
absl::Status Digest(const Context& context, const std::string& name);
absl::Status Status(const Context& context);
absl::Status EndLease(const Context& context, std::uint64_t id);

struct TopArguments {
  std::chrono::milliseconds interval = std::chrono::seconds(1);
  // None means no end on a terminal, and otherwise once.
  std::optional<std::uint64_t> count;
};
absl::Status Top(const Context& context, const TopArguments& arguments);

// What the commands that change a name take.
struct Change {
  std::string name;
  std::string device;
  std::optional<std::uint64_t> expected_version;
};
// A `file` of "-" is standard input.
absl::Status Put(const Context& context, const Change& change, const std::string& file);
// `change` overrides the same fields of `options`. A `path` of "-" is standard input.
absl::Status Load(const Context& context, const Change& change, const std::string& path,
                  LoadOptions options);
absl::Status Move(const Context& context, const Change& change);
absl::Status Lock(const Context& context, const std::string& name, bool locked);
absl::Status Demote(const Context& context, const Change& change, bool to_disk);
// Tries every name. Returns the last error, and reports any before it.
absl::Status Remove(const Context& context, const std::vector<std::string>& names,
                    std::optional<std::uint64_t> expected_version);

struct WaitArguments {
  std::uint64_t after_version = kAbsent;
  bool next = false;
  std::optional<std::chrono::milliseconds> timeout;
};
absl::Status Wait(const Context& context, const std::string& name, const WaitArguments& arguments);

// The metadata by which put marks a bundle as a plain file, whatever its bytes look like.
inline constexpr const char* kKindKey = "gpumemd.kind";
inline constexpr const char* kFileKind = "file";

struct GetArguments {
  std::string file;    // "-" is standard output.
  std::string format;  // As --format takes it; empty goes by the bundle and the ending.
  std::optional<std::string> tensor;
};
absl::Status Get(const Context& context, const std::string& name, const GetArguments& arguments);

struct BenchArguments {
  std::uint64_t size;
  std::string device;
  int runs = 5;
  std::vector<std::string> parts = {"transfers", "sizes", "pinned", "device", "calls", "batches"};
};
absl::Status Bench(const Context& context, const BenchArguments& arguments);

}  // namespace gpumemd::cli
