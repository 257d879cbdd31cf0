#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "server/keeper/rendezvous.h"
#include "server/persistence/keeper_link.h"

namespace gpumemd::server {

// The keeper of a daemon that was given none. server/keeper/rendezvous.h says how it is found. Not
// thread-safe.
class OwnKeeper {
 public:
  // `listener` is the daemon's socket. Unless it `inherits`, as on a port that chance picked, an
  // earlier daemon's keeper is not looked for at the start.
  static absl::StatusOr<std::unique_ptr<OwnKeeper>> For(int listener, bool inherits);

  // Connects to the keeper, and first starts one if none runs. Fails as KeeperLink::Greet does, but
  // never with kUnreachable.
  absl::StatusOr<KeeperLink> Connect();

  // Ends the keeper, and waits until it has let go of all memory.
  void End();

 private:
  OwnKeeper(keeper::Rendezvous rendezvous, std::vector<UniqueFd> credentials, bool inherits);

  absl::StatusOr<UniqueFd> Spawn();

  const keeper::Rendezvous rendezvous_;
  const std::vector<UniqueFd> credentials_;
  const std::string program_;
  bool looks_first_;
  pid_t child_ = 0;
};

}  // namespace gpumemd::server
