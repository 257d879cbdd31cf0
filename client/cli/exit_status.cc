#include "client/cli/exit_status.h"

#include <iostream>

#include "client/cli/json.h"
#include "client/cli/text.h"
#include "common/status.h"

namespace gpumemd::cli {

ExitStatus Report(const absl::Status& status, std::string_view command, bool json) {
  if (status.ok()) return kSuccess;
  const Reason reason = ReasonOf(status);
  std::cerr << (json ? FormatJson({{"reason", ReasonName(reason)}, {"message", MessageOf(status)}},
                                  -1)
                     : "gpumemctl: " + Printable(MessageOf(status)))
            << '\n';
  switch (reason) {
    case Reason::kInvalidArgument:
      return kUsage;
    case Reason::kTimeout:
      return command == "wait" ? kNotInTime : kNoDaemon;
    case Reason::kUnreachable:
    case Reason::kDeviceLost:
    case Reason::kShuttingDown:
      return kNoDaemon;
    case Reason::kUnknownBundle:
    case Reason::kUnknownDevice:
    case Reason::kUnknownFile:
      return kNotFound;
    case Reason::kOutOfMemory:
      return kNoMemory;
    case Reason::kVersionMismatch:
    case Reason::kBusy:
      return kConflict;
    case Reason::kUnauthenticated:
    case Reason::kPermissionDenied:
      return kDenied;
    default:
      return kFailure;
  }
}

}  // namespace gpumemd::cli
