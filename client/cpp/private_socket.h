#pragma once

#include "common/unique_fd.h"

namespace gpumemd::internal {

// A socket that a forked child does not keep. The daemon learns of a client's death when its
// sockets close, and a child that held them would keep the dead parent's memory in use.
class PrivateSocket {
 public:
  explicit PrivateSocket(UniqueFd socket);
  PrivateSocket(const PrivateSocket&) = delete;
  PrivateSocket& operator=(const PrivateSocket&) = delete;
  ~PrivateSocket();

  int get() const { return socket_.get(); }
  // A duplicate for somebody else to own, which a child does not keep either. At most once.
  int Lend();

 private:
  struct Registry;

  void CloseInChild();

  UniqueFd socket_;
  int lent_ = -1;
};

}  // namespace gpumemd::internal
