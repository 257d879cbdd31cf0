#pragma once

#include <algorithm>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "server/catalogue/bundle_table.h"

namespace gpumemd::server {

// A [[model]] table of the configuration file.
struct DeclaredModel {
  enum class Load : std::uint8_t { kOnOpen, kAtStart, kLocked };

  bool operator==(const DeclaredModel&) const = default;

  BundleTable::Key key;
  std::string source;
  std::string device;
  Load load = Load::kOnOpen;
  bool follow = false;
  // Where its files may be.
  std::vector<std::string> model_roots = {};
};

// Thread-safe.
class DeclaredModels {
 public:
  // Returns the earlier ones.
  std::vector<DeclaredModel> Replace(std::vector<DeclaredModel> models) {
    const std::lock_guard lock(mutex_);
    return std::exchange(models_, std::move(models));
  }

  std::optional<DeclaredModel> Find(const BundleTable::Key& key) const {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(models_, key, &DeclaredModel::key);
    return found == models_.end() ? std::nullopt : std::optional(*found);
  }

 private:
  mutable std::mutex mutex_;  // Guards what follows.
  std::vector<DeclaredModel> models_;
};

}  // namespace gpumemd::server
