#include "server/memory/block_pool.h"

#include <algorithm>

#include "common/status.h"

namespace gpumemd::server {
namespace {

class UnreachableBlock final : public Block {
 public:
  UnreachableBlock(std::uint64_t size, bool on_host) : size_(size), on_host_(on_host) {}

  std::byte* data() const override { return nullptr; }
  std::uint64_t size() const override { return size_; }
  bool on_host() const override { return on_host_; }
  absl::StatusOr<UniqueFd> Export(bool /*writable*/) const override {
    return Error(Reason::kOtherDaemon, "the memory is from before the daemon restarted");
  }

 private:
  const std::uint64_t size_;
  const bool on_host_;
};

}  // namespace

BlockPool::BlockPool(std::shared_ptr<Device> device, std::shared_ptr<Device> pinner,
                     std::uint64_t limit)
    : device_(std::move(device)),
      pinner_(std::move(pinner)),
      limit_(limit),
      reaper_([this](const std::stop_token& stop) { Reap(stop); }) {}

void BlockPool::SetQuotas(Quotas quotas) {
  const std::lock_guard lock(mutex_);
  quotas_ = std::move(quotas);
}

std::uint64_t BlockPool::LimitFor(const std::string& tenant) const {
  const std::lock_guard lock(mutex_);
  return QuotaOf(tenant);
}

absl::StatusOr<BlockPool::Taken> BlockPool::Take(std::uint64_t size, const Account& account,
                                                 Interrupt interrupt) {
  const std::string& tenant = account.tenant;
  const std::uint64_t block_size = RoundUp(std::min(size, limit_ + 1), kBlockBytes);
  const auto charge = static_cast<std::int64_t>(block_size);

  std::unique_lock lock(mutex_);
  if (account.read_only) RETURN_IF_ERROR(AdmitReader(tenant, block_size));
  if (const std::uint64_t quota = QuotaOf(tenant);
      quota < limit_ && tenants_[tenant].reserved_bytes + block_size > quota) {
    return OverQuota(tenant, size);
  }
  if (reserved_bytes_ + block_size > limit_) {
    lock.unlock();
    return OutOfMemory(size);
  }
  Reserve(account, charge);
  if (auto block = TakeCached(block_size)) return Taken{std::move(block), false};

  // Free blocks count towards the limit until they are really gone.
  Evict(Unreserved());
  const absl::Status room = WaitUntil(freed_, lock, interrupt, [this] {
    return reserved_bytes_ + doomed_bytes_ - reaped_bytes_ <= limit_;
  });
  lock.unlock();
  auto taken = room.ok() ? Allocate(block_size) : room;
  if (taken.ok()) return taken;

  lock.lock();
  Reserve(account, -charge);
  lock.unlock();
  // The host's own error says whether it or a cgroup is short.
  const bool gpu_is_full = !device_->is_cpu() && ReasonOf(taken.status()) == Reason::kOutOfMemory;
  return gpu_is_full ? OutOfMemory(size) : taken.status();
}

absl::StatusOr<BlockPool::Taken> BlockPool::Allocate(std::uint64_t size) {
  ASSIGN_OR_RETURN(auto block, device_->Allocate(size));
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
  if (size > Unreserved()) {
    lock.unlock();
    return OutOfMemory(size);
  }
  Reserve({tenant}, static_cast<std::int64_t>(size));
  tenants_[tenant].exported_bytes += size;
  return block;
}

std::unique_ptr<Block> BlockPool::AdoptUnreachable(std::uint64_t size, const std::string& tenant) {
  const std::lock_guard lock(mutex_);
  Reserve({tenant}, static_cast<std::int64_t>(size));
  tenants_[tenant].exported_bytes += size;
  return std::make_unique<UnreachableBlock>(size, device_->is_cpu());
}

void BlockPool::Return(std::unique_ptr<Block> block, const Account& account, bool exported) {
  const std::uint64_t size = block->size();
  const std::lock_guard lock(mutex_);
  Reserve(account, -static_cast<std::int64_t>(size));
  if (exported) tenants_[account.tenant].exported_bytes -= size;
  if (exported || size > kCacheBytes) {
    doomed_bytes_ += size;
    doomed_.push_back(std::move(block));
    reaper_needed_.notify_one();
    return;
  }
  cached_bytes_ += size;
  cache_.push_back({std::move(block), Clock::now() + kCacheTime});
  Evict(kCacheBytes);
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

absl::Status BlockPool::Reclaim(Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(WaitUntil(freed_, lock, interrupt, [this, last = last_free_id_] {
    return pending_frees_.empty() || *pending_frees_.begin() > last;
  }));
  Evict(0);
  return WaitUntil(freed_, lock, interrupt,
                   [this, doomed = doomed_bytes_] { return reaped_bytes_ >= doomed; });
}

void BlockPool::Count(const std::string& tenant, std::uint64_t MemoryUsage::* figure,
                      std::int64_t delta) {
  const std::lock_guard lock(mutex_);
  tenants_[tenant].*figure += delta;
}

BlockPool::Report BlockPool::report() const {
  const std::lock_guard lock(mutex_);
  return {tenants_, cached_bytes_ + doomed_bytes_ - reaped_bytes_};
}

absl::StatusOr<std::uint64_t> BlockPool::FreeBytes() const {
  ASSIGN_OR_RETURN(const std::uint64_t free, device_->FreeBytes());
  if (!device_->is_cpu()) return free;
  const std::lock_guard lock(mutex_);
  const std::uint64_t total = pinned() ? limit_ : device_->info().total_bytes;
  return std::min(free, total - std::min(reserved_bytes_, total));
}

absl::Status BlockPool::OutOfMemory(std::uint64_t requested) const {
  ASSIGN_OR_RETURN(std::uint64_t free, FreeBytes());
  const std::lock_guard lock(mutex_);
  free = std::min(free, Unreserved() / kBlockBytes * kBlockBytes);
  return Error(Reason::kOutOfMemory,
               "{} is out of {}memory: requested {} bytes ({}), free {} ({}), limit {} ({})",
               device_->info().id, pinned() ? "pinned " : "", requested, FormatSize(requested),
               free, FormatSize(free), limit_, FormatSize(limit_));
}

absl::Status BlockPool::OverQuota(const std::string& tenant, std::uint64_t requested) const {
  const std::uint64_t quota = QuotaOf(tenant);
  const std::uint64_t taken = std::min(quota, tenants_.at(tenant).reserved_bytes);
  const std::uint64_t free = (quota - taken) / kBlockBytes * kBlockBytes;
  return Error(Reason::kOutOfMemory,
               "tenant {} is out of its quota of {}memory on {}: requested {} bytes ({}), free {} "
               "({}), limit {} ({})",
               Quote(tenant), pinned() ? "pinned " : "", device_->info().id, requested,
               FormatSize(requested), free, FormatSize(free), quota, FormatSize(quota));
}

std::uint64_t BlockPool::QuotaOf(const std::string& tenant) const {
  const auto found = quotas_.find(tenant);
  return found == quotas_.end() ? limit_ : std::min(found->second, limit_);
}

absl::Status BlockPool::AdmitReader(const std::string& tenant, std::uint64_t block_size) {
  const std::uint64_t most = std::clamp(QuotaOf(tenant) / 2, kBlockBytes, 1 * kGiB);
  const std::uint64_t taken = readers_bytes_[tenant];
  if (taken + block_size <= most) return absl::OkStatus();
  return Error(Reason::kOutOfMemory,
               "read-only credentials cannot take the tenant's staging on {} beyond {}: they have "
               "{}, and {} were requested",
               device_->info().id, FormatSize(most), FormatSize(taken), FormatSize(block_size));
}

void BlockPool::Reserve(const Account& account, std::int64_t delta) {
  reserved_bytes_ += delta;
  MemoryUsage& usage = tenants_[account.tenant];
  usage.reserved_bytes += delta;
  if (pinned()) usage.pinned_bytes += delta;
  if (account.read_only) readers_bytes_[account.tenant] += delta;
}

std::unique_ptr<Block> BlockPool::TakeCached(std::uint64_t size) {
  const auto found = std::find_if(cache_.rbegin(), cache_.rend(), [size](const FreeBlock& free) {
    return free.block->size() == size;
  });
  if (found == cache_.rend()) return nullptr;
  std::unique_ptr<Block> block = std::move(found->block);
  cache_.erase(std::next(found).base());
  cached_bytes_ -= size;
  return block;
}

void BlockPool::Evict(std::uint64_t keep) {
  for (; cached_bytes_ > keep; cache_.pop_front()) {
    const std::uint64_t size = cache_.front().block->size();
    cached_bytes_ -= size;
    doomed_bytes_ += size;
    doomed_.push_back(std::move(cache_.front().block));
    reaper_needed_.notify_one();
  }
}

void BlockPool::Reap(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    // Looks at the cache unasked, so that returning a block need not wake a thread.
    const auto next = cache_.empty() ? Clock::now() + kCacheTime : cache_.front().expiry;
    reaper_needed_.wait_until(lock, stop, next, [this] { return !doomed_.empty(); });
    while (!cache_.empty() && cache_.front().expiry <= Clock::now()) Evict(cached_bytes_ - 1);
    if (doomed_.empty()) continue;

    std::unique_ptr<Block> block = std::move(doomed_.front());
    doomed_.pop_front();
    const std::uint64_t size = block->size();
    lock.unlock();
    block.reset();
    lock.lock();
    reaped_bytes_ += size;
    freed_.notify_all();
  }
}

}  // namespace gpumemd::server
