#pragma once

#include <memory>

namespace gpumemd::server {

// The exclusive right to build a name. It lasts until it is destroyed or the name is published.
struct Claim {
  std::shared_ptr<void> grant;
};

}  // namespace gpumemd::server
