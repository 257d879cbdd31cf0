#include "server/memory/block_cache.h"

#include <algorithm>

namespace gpumemd::server {

BlockCache::BlockCache(std::mutex& mutex, std::condition_variable& freed)
    : mutex_(mutex), freed_(freed), reaper_([this](const std::stop_token& stop) { Reap(stop); }) {}

bool BlockCache::Has(std::uint64_t size) const {
  return std::ranges::any_of(cache_,
                             [size](const Entry& free) { return free.block->size() == size; });
}

std::unique_ptr<Block> BlockCache::Take(std::uint64_t size) {
  const auto found = std::find_if(cache_.rbegin(), cache_.rend(),
                                  [size](const Entry& free) { return free.block->size() == size; });
  if (found == cache_.rend()) return nullptr;
  std::unique_ptr<Block> block = std::move(found->block);
  cache_.erase(std::next(found).base());
  cached_bytes_ -= size;
  return block;
}

void BlockCache::Put(std::unique_ptr<Block> block, bool reusable) {
  if (!reusable || block->size() > kCapacityBytes) {
    Free(std::move(block));
    return;
  }
  cached_bytes_ += block->size();
  cache_.push_back({std::move(block), Clock::now() + kLifetime});
  Evict(kCapacityBytes);
}

void BlockCache::Evict(std::uint64_t keep) {
  for (; cached_bytes_ > keep; cache_.pop_front()) {
    cached_bytes_ -= cache_.front().block->size();
    Free(std::move(cache_.front().block));
  }
}

void BlockCache::Free(std::unique_ptr<Block> block) {
  evicted_bytes_ += block->size();
  evicted_.push_back(std::move(block));
  reaper_needed_.notify_one();
}

void BlockCache::Reap(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    // Wakes up by itself to check for expired blocks, so that returning a block need not wake it.
    const auto next = cache_.empty() ? Clock::now() + kLifetime : cache_.front().expiry;
    reaper_needed_.wait_until(lock, stop, next, [this] { return !evicted_.empty(); });
    while (!cache_.empty() && cache_.front().expiry <= Clock::now()) Evict(cached_bytes_ - 1);
    if (evicted_.empty()) continue;

    std::unique_ptr<Block> block = std::move(evicted_.front());
    evicted_.pop_front();
    const std::uint64_t size = block->size();
    lock.unlock();
    block.reset();
    lock.lock();
    freed_bytes_ += size;
    freed_.notify_all();
  }
}

}  // namespace gpumemd::server
