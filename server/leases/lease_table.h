#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/leases/lease.h"

namespace gpumemd::server {

// The living leases, and the thread that ends those that expire. Thread-safe.
class LeaseTable {
 public:
  static constexpr std::chrono::milliseconds kDefaultTtl = std::chrono::seconds(30);
  static constexpr std::chrono::milliseconds kShortestTtl{200};
  static constexpr std::chrono::milliseconds kLongestTtl = std::chrono::hours(1);

  explicit LeaseTable(const Lease::Dependencies& dependencies);

  // Tells this daemon's ids from all others.
  std::uint64_t instance() const { return instance_; }

  // The TTL is brought within the bounds above.
  absl::StatusOr<std::shared_ptr<Lease>> Open(LeaseOptions options);
  // The lease that `token` proves. Another tenant's is as good as ended.
  absl::StatusOr<std::shared_ptr<Lease>> Authenticate(std::string_view token,
                                                      const std::string& tenant) const;
  // Null if it has ended.
  std::shared_ptr<Lease> Find(std::uint64_t number) const;
  std::vector<std::shared_ptr<Lease>> List() const;
  // The holders of one tenant or of all, oldest first. One whose lease has ended is listed for as
  // long as it has mappings.
  std::vector<std::shared_ptr<const Holder>> Holders(
      const std::optional<std::string>& tenant) const;
  // A holder for the mappings of an earlier daemon's lease. It gets a new id.
  std::shared_ptr<Holder> AddEndedHolder(LeaseInfo identity);

  // The tenants that have had a lease. They live as long as the table.
  std::map<std::string, const Tenant*> Tenants() const;
  Tenant& TenantNamed(const std::string& name);
  absl::StatusOr<Ticket> FindTicket(std::string_view ticket) const;
  // Takes a ticket from its lease.
  absl::StatusOr<Ticket> Redeem(std::string_view ticket);

  // `why` completes "the lease ended because ...". Does nothing if it has ended.
  void End(const std::shared_ptr<Lease>& lease, std::string_view why);
  // Ends all leases and refuses new ones, with `reason`.
  void Close(const absl::Status& reason);
  // The reason that Close was given; OK until then.
  absl::Status status() const { return closed_.status(); }
  std::stop_token closed() const { return closed_.tripped(); }

 private:
  void ExpireLeases(const std::stop_token& stop);

  const Lease::Dependencies dependencies_;
  const std::uint64_t instance_ = SecretSource().Next64();
  ErrorLatch closed_;

  std::atomic<bool> opened_ = false;  // Whether a lease was opened since the expirer looked.

  mutable std::mutex mutex_;  // Guards what follows.
  SecretSource secrets_;
  std::map<std::string, Tenant> tenants_;
  absl::flat_hash_map<std::uint64_t, std::shared_ptr<Lease>> leases_;
  std::map<std::uint64_t, std::weak_ptr<Holder>> holders_;
  std::uint64_t last_number_ = 0;

  std::jthread expirer_;
};

}  // namespace gpumemd::server
