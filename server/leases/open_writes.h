#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "server/memory/storage.h"

namespace gpumemd::server {

// A lease's writes that take several calls; see Write in memory.proto. Each keeps its storage from
// being published. Thread-safe.
class OpenWrites {
 public:
  explicit OpenWrites(std::shared_ptr<Budget> budget) : budget_(std::move(budget)) {}

  // Opens the write `id` to all of `target`, unless it is open.
  absl::Status Begin(std::uint64_t id, const View& target);

  // Notes that `part` has been written, and ends the write if nothing is left.
  void Advance(std::uint64_t id, const View& part);

  void End(std::uint64_t id);

  // Ends all, and opens none from then on.
  void Close();

 private:
  struct Write {
    Storage::Writer writer;
    std::map<std::uint64_t, std::uint64_t> unwritten;  // The beginning of each range, by its end.
    Charge charge;
  };

  const std::shared_ptr<Budget> budget_;

  std::mutex mutex_;  // Guards what follows.
  std::map<std::uint64_t, Write> writes_;
  bool closed_ = false;
};

}  // namespace gpumemd::server
