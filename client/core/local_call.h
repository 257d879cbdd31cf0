// Unary calls through a ring.

#pragma once

#include <string>
#include <string_view>

#include "client/core/session.h"

namespace gpumemd::core {

// A call of the session's lease, as it would go to gRPC.
struct LocalCall {
  std::string_view method;
  std::string_view request;
  std::string_view sequence;  // Its `gpumemd-sequence`, or empty.
};

// Whether calls of that method may take a ring at all.
bool MayCallLocally(const Session& session, std::string_view method);

// Makes the call, and stores its encoded response. Returns false if it should go over gRPC instead:
// then it has had no effect, or its lease has ended. After a timeout or a stop it may still take
// effect.
StatusOr<bool> CallLocally(Session& session, const LocalCall& call, const WaitLimits& limits,
                           std::string& response);

}  // namespace gpumemd::core
