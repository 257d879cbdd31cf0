#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "common/cuda/driver.h"

namespace gpumemd::server {

// Words of host memory that a GPU writes when it reaches a point in a stream. Reading one costs
// nothing, while querying an event takes over a microsecond. A raised flag proves completion, but a
// lowered one proves nothing: a flag is lost if its word is used again, and after an error it is
// never raised. Thread-safe.
class CompletionFlags {
 public:
  class Flag {
   public:
    Flag(const std::atomic<std::uint32_t>& word, std::uint32_t value)
        : word_(&word), value_(value) {}
    bool raised() const { return *word_ == value_; }

   private:
    const std::atomic<std::uint32_t>* word_;
    std::uint32_t value_;
  };

  // Null if the driver refuses. This, the destructor and Queue need the same context current.
  static std::unique_ptr<CompletionFlags> Create(const cuda::Driver& driver);
  CompletionFlags(const CompletionFlags&) = delete;
  CompletionFlags& operator=(const CompletionFlags&) = delete;
  ~CompletionFlags() { driver_.MemHostUnregister(words_.get()); }

  // Nothing if the driver refuses.
  std::optional<Flag> Queue(CUstream stream);

 private:
  static constexpr std::uint32_t kCount = 2048;
  struct alignas(4096) Words : std::array<std::atomic<std::uint32_t>, kCount> {};

  CompletionFlags(const cuda::Driver& driver, std::unique_ptr<Words> words)
      : driver_(driver), words_(std::move(words)) {}

  const cuda::Driver& driver_;
  const std::unique_ptr<Words> words_;
  CUdeviceptr address_ = 0;
  std::atomic<std::uint32_t> last_value_ = 0;
};

}  // namespace gpumemd::server
