#include "server/operations/listing.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "common/status.h"

namespace gpumemd::server {
namespace {

constexpr std::size_t kLargestPage = 1000;

std::size_t PageSize(const PageRequest& request) {
  return request.size == 0 ? kLargestPage : std::min(request.size, kLargestPage);
}

}  // namespace

absl::StatusOr<Page<LeaseInfo>> ListLeases(Engine& engine, const Principal& principal,
                                           const PageRequest& request) {
  std::uint64_t after = 0;
  if (!request.token.empty() && !absl::SimpleAtoi(request.token, &after)) {
    return Error(Reason::kInvalidArgument, "the page token is not one that gpumemd made");
  }
  Page<LeaseInfo> page;
  for (const auto& holder : engine.Holders(principal.VisibleTenant())) {
    if (holder->identity().id <= after) continue;
    if (page.entries.size() == PageSize(request)) {
      page.next_token = std::to_string(page.entries.back().id);
      break;
    }
    page.entries.push_back(holder->Describe());
  }
  return page;
}

Page<BundleInfo> ListBundles(Engine& engine, const std::string& tenant, const std::string& prefix,
                             const PageRequest& request) {
  Page<BundleInfo> page;
  auto bundles = engine.bundles().List(tenant, prefix, request.token, PageSize(request) + 1);
  if (bundles.size() > PageSize(request)) {
    bundles.pop_back();
    page.next_token = bundles.back()->info.name;
  }
  const auto holders = engine.Holders(tenant);
  page.entries.reserve(bundles.size());
  for (const auto& bundle : bundles) {
    page.entries.push_back(bundle->Describe(holders, /*listed=*/0).bundle);
  }
  return page;
}

absl::StatusOr<BundleDescription> DescribeBundle(Engine& engine, const BundleTable::Key& key) {
  ASSIGN_OR_RETURN(const auto bundle, engine.bundles().Get(key));
  BundleDescription description = bundle->Describe(engine.Holders(key.tenant), kLargestPage);
  description.metadata = bundle->manifest->metadata;
  return description;
}

}  // namespace gpumemd::server
