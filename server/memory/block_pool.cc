#include "server/memory/block_pool.h"

#include <algorithm>

#include "common/status.h"

namespace gpumemd::server {
namespace {

class UnreachableBlock final : public Block {
 public:
  explicit UnreachableBlock(std::uint64_t size) : Block(size) {}

  absl::StatusOr<UniqueFd> Export(bool /*writable*/) const override {
    return Error(Reason::kOtherDaemon, "the memory is from before the daemon restarted");
  }
};

}  // namespace

BlockPool::BlockPool(std::shared_ptr<Device> device, std::shared_ptr<Device> pinner,
                     std::uint64_t limit)
    : device_(std::move(device)),
      pinner_(std::move(pinner)),
      limit_(limit),
      accounts_(device_->info().id, pinned(), limit) {}

void BlockPool::SetQuotas(PoolAccounts::Quotas quotas) {
  const std::lock_guard lock(mutex_);
  accounts_.SetQuotas(std::move(quotas));
}

std::uint64_t BlockPool::LimitFor(const std::string& tenant) const {
  const std::lock_guard lock(mutex_);
  return accounts_.QuotaOf(tenant);
}

std::uint64_t BlockPool::QuotaLeftOf(const std::string& tenant) const {
  const std::lock_guard lock(mutex_);
  return accounts_.QuotaLeftOf(tenant);
}

absl::StatusOr<BlockPool::Taken> BlockPool::Take(std::uint64_t size, const Account& account,
                                                 Interrupt interrupt, const Filler& fill) {
  const std::uint64_t block_size = BlockSizeFor(size);
  const auto charge = static_cast<std::int64_t>(block_size);

  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(accounts_.Admit(account, block_size, size));
  if (accounts_.reserved() + block_size > limit_) {
    lock.unlock();
    return OutOfMemory(size);
  }
  accounts_.Reserve(account, charge);
  if (auto block = fill ? nullptr : cache_.Take(block_size)) return Taken{std::move(block), false};

  // Free blocks count towards the limit until they are really gone.
  cache_.Evict(accounts_.unreserved());
  const absl::Status room = WaitUntil(freed_, lock, interrupt, [this] {
    return accounts_.reserved() + cache_.evicted_bytes() - cache_.freed_bytes() <= limit_;
  });
  lock.unlock();
  auto taken = room.ok() ? Allocate(block_size, fill) : room;
  if (taken.ok()) return taken;

  lock.lock();
  accounts_.Reserve(account, -charge);
  lock.unlock();
  // A driver's error lacks the figures. The host's has its own, which may be those of a cgroup.
  const bool gpu_is_full = !device_->is_cpu() && ReasonOf(taken.status()) == Reason::kOutOfMemory;
  return gpu_is_full ? OutOfMemory(size, MessageOf(taken.status())) : taken.status();
}

absl::StatusOr<BlockPool::Taken> BlockPool::Allocate(std::uint64_t size, const Filler& fill) {
  ASSIGN_OR_RETURN(auto block, device_->Allocate(size, fill));
  if (pinner_) {
    ASSIGN_OR_RETURN(block, pinner_->Pin(std::move(block)));
  }
  return Taken{std::move(block), device_->is_cpu()};
}

absl::StatusOr<std::unique_ptr<Block>> BlockPool::Adopt(UniqueFd descriptor, std::uint64_t size,
                                                        const std::string& tenant) {
  ASSIGN_OR_RETURN(auto block, device_->Import(std::move(descriptor), size));
  if (pinner_) {
    ASSIGN_OR_RETURN(block, pinner_->Pin(std::move(block)));
  }
  std::unique_lock lock(mutex_);
  if (size > accounts_.unreserved()) {
    lock.unlock();
    return OutOfMemory(size);
  }
  accounts_.Reserve({tenant}, static_cast<std::int64_t>(size));
  accounts_.UsageOf(tenant).exported_bytes += size;
  return block;
}

std::unique_ptr<Block> BlockPool::AdoptUnreachable(std::uint64_t size, const std::string& tenant) {
  const std::lock_guard lock(mutex_);
  accounts_.Reserve({tenant}, static_cast<std::int64_t>(size));
  accounts_.UsageOf(tenant).exported_bytes += size;
  return std::make_unique<UnreachableBlock>(size);
}

void BlockPool::Return(std::unique_ptr<Block> block, const Account& account, bool exported) {
  const std::uint64_t size = block->size();
  const std::lock_guard lock(mutex_);
  accounts_.Reserve(account, -static_cast<std::int64_t>(size));
  if (exported) accounts_.UsageOf(account.tenant).exported_bytes -= size;
  cache_.Put(std::move(block), /*reusable=*/!exported);
}

std::uint64_t BlockPool::BeginFree() {
  const std::lock_guard lock(mutex_);
  pending_frees_.insert(pending_frees_.end(), ++last_free_id_);
  return last_free_id_;
}

void BlockPool::EndFree(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  pending_frees_.erase(id);
  freed_.notify_all();
}

bool BlockPool::MayGetFreeBlock(std::uint64_t size) const {
  const std::lock_guard lock(mutex_);
  return !pending_frees_.empty() && size <= BlockCache::kCapacityBytes &&
         !cache_.Has(RoundUp(size, kBlockBytes));
}

absl::Status BlockPool::Reclaim(Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(WaitUntil(freed_, lock, interrupt, [this, last = last_free_id_] {
    return pending_frees_.empty() || *pending_frees_.begin() > last;
  }));
  cache_.Evict(0);
  return WaitUntil(freed_, lock, interrupt, [this, evicted = cache_.evicted_bytes()] {
    return cache_.freed_bytes() >= evicted;
  });
}

void BlockPool::Count(const std::string& tenant, std::uint64_t MemoryUsage::* figure,
                      std::int64_t delta) {
  const std::lock_guard lock(mutex_);
  accounts_.UsageOf(tenant).*figure += delta;
}

BlockPool::Report BlockPool::report() const {
  const std::lock_guard lock(mutex_);
  return {accounts_.tenants(), cache_.held_bytes()};
}

absl::StatusOr<std::uint64_t> BlockPool::FreeBytes() const {
  ASSIGN_OR_RETURN(const std::uint64_t free, device_->FreeBytes());
  if (!device_->is_cpu()) return free;
  const std::lock_guard lock(mutex_);
  const std::uint64_t total = pinned() ? limit_ : device_->info().total_bytes;
  return std::min(free, total - std::min(accounts_.reserved(), total));
}

absl::StatusOr<BlockPool::Shortfall> BlockPool::ShortfallFor(std::uint64_t size,
                                                             const std::string& tenant) const {
  ASSIGN_OR_RETURN(const std::uint64_t free, FreeBytes());
  const std::lock_guard lock(mutex_);
  size = BlockSizeFor(size);
  const std::uint64_t available = std::min(free + cache_.held_bytes(), accounts_.unreserved());
  return Shortfall{size - std::min(size, accounts_.QuotaLeftOf(tenant)),
                   size - std::min(size, available)};
}

absl::Status BlockPool::ExpectRoom(std::uint64_t size, const std::string& tenant) {
  ASSIGN_OR_RETURN(const Shortfall shortfall, ShortfallFor(size, tenant));
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(accounts_.Admit({tenant}, BlockSizeFor(size), size));
  lock.unlock();
  return shortfall.of_pool > 0 ? OutOfMemory(size) : absl::OkStatus();
}

std::uint64_t BlockPool::BlockSizeFor(std::uint64_t size) const {
  // Any size past the limit is refused, and a very large one would overflow when rounded up.
  return RoundUp(std::min(size, limit_ + 1), kBlockBytes);
}

absl::Status BlockPool::OutOfMemory(std::uint64_t requested, std::string_view cause) const {
  ASSIGN_OR_RETURN(std::uint64_t free, FreeBytes());
  const std::lock_guard lock(mutex_);
  free = std::min(free, accounts_.unreserved() / kBlockBytes * kBlockBytes);
  return Error(Reason::kOutOfMemory,
               "{} is out of {}memory: requested {} bytes ({}), free {} ({}), limit {} ({}){}{}",
               device_->info().id, pinned() ? "pinned " : "", requested, FormatSize(requested),
               free, FormatSize(free), limit_, FormatSize(limit_), cause.empty() ? "" : "; ",
               cause);
}

}  // namespace gpumemd::server
