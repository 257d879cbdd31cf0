#pragma once

#include <cstdint>

#include "common/base/unique_fd.h"

namespace gpumemd::core {

// A descriptor that a forked child does not keep. The daemon learns of a client's death when its
// sockets close and its locks go, and a child that held them would keep the dead parent's memory in
// use.
class CloseOnForkFd {
 public:
  explicit CloseOnForkFd(UniqueFd file);
  CloseOnForkFd(const CloseOnForkFd&) = delete;
  CloseOnForkFd& operator=(const CloseOnForkFd&) = delete;
  ~CloseOnForkFd();

  int get() const { return file_.get(); }
  // Returns a duplicate for another owner, which a forked child closes too. Call it at most once.
  int Lend();

  // A number that is greater in a forked child than it was in its parent. It takes no system call.
  static std::uint64_t Forks();

 private:
  struct Registry;

  void CloseInChild();

  UniqueFd file_;
  int lent_ = -1;
};

}  // namespace gpumemd::core
