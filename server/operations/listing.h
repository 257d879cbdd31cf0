// The cores of the calls that tell what exists and who holds it, which service.proto documents.

#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "server/engine/engine.h"

namespace gpumemd::server {

struct PageRequest {
  // Zero means the largest.
  std::size_t size = 0;
  // The `next_token` of the page before; empty for the first.
  std::string token = {};
};

template <typename Entry>
struct Page {
  std::vector<Entry> entries;
  // Empty on the last page.
  std::string next_token;
};

absl::StatusOr<Page<LeaseInfo>> ListLeases(Engine& engine, const Principal& principal,
                                           const PageRequest& request);

Page<BundleInfo> ListBundles(Engine& engine, const std::string& tenant, const std::string& prefix,
                             const PageRequest& request);

absl::StatusOr<BundleDescription> DescribeBundle(Engine& engine, const BundleTable::Key& key);

}  // namespace gpumemd::server
