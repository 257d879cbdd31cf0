#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace gpumemd::server {

using ChunkHash = std::array<std::uint64_t, 2>;

class Delta;

// What has been found out about the bytes of one version of a bundle, whatever tier it is in. It
// stays empty until a digest or another daemon needs it. Thread-safe.
class Content {
 public:
  // Both are of all chunks, in hexadecimal.
  struct Digests {
    std::string of_bytes;
    std::string of_bundle;  // With its manifest and layout: the one that users see.
  };
  // The deltas, oldest first. Each leads to the next version, and the last to this one.
  using History = std::vector<std::shared_ptr<Delta>>;

  std::optional<ChunkHash> HashOf(std::size_t chunk) const {
    const std::lock_guard lock(mutex_);
    return chunk < hashes_.size() ? hashes_[chunk] : std::nullopt;
  }
  void SetHash(std::size_t chunk, ChunkHash hash) {
    const std::lock_guard lock(mutex_);
    if (chunk >= hashes_.size()) hashes_.resize(chunk + 1);
    hashes_[chunk] = hash;
  }

  // A copy for the same bytes under another manifest.
  std::shared_ptr<Content> WithoutDigests() const {
    auto copy = std::make_shared<Content>();
    copy->hashes_ = Get(hashes_);
    copy->history_ = Get(history_);
    return copy;
  }

  std::optional<Digests> digests() const { return Get(digests_); }
  void set_digests(Digests digests) { Set(digests_, std::move(digests)); }
  // Held by the thread that hashes all chunks, so that others wait instead of repeating the work.
  std::timed_mutex& hashing() { return hashing_; }

  History history() const { return Get(history_); }
  void set_history(History history) { Set(history_, std::move(history)); }

  // Whether other daemons may have it, and so will want only what changes.
  bool shared() const { return shared_; }
  void MarkShared() { shared_ = true; }

 private:
  template <typename T>
  T Get(const T& member) const {
    const std::lock_guard lock(mutex_);
    return member;
  }
  void Set(auto& member, auto value) {
    const std::lock_guard lock(mutex_);
    member = std::move(value);
  }

  std::atomic<bool> shared_ = false;
  std::timed_mutex hashing_;

  mutable std::mutex mutex_;  // Guards what follows.
  std::vector<std::optional<ChunkHash>> hashes_;
  std::optional<Digests> digests_;
  History history_;
};

}  // namespace gpumemd::server
