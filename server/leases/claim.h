#pragma once

#include <memory>

namespace gpumemd::server {

// While one lives, and its name is not published, it is its owner's turn to build that name.
struct Claim {
  std::shared_ptr<void> grant;
};

}  // namespace gpumemd::server
