#include "server/rpc/grpc_log.h"

#include <grpc/support/log.h>

#include "server/device/log.h"

namespace gpumemd::server {

void CaptureGrpcLog() {
#ifdef GPR_ERROR  // Current releases of gRPC log through Abseil instead.
  gpr_set_log_function([](gpr_log_func_args* entry) {
    // Anyone can fail a handshake, at any rate.
    const bool of_handshake = std::string_view(entry->file).find("/tsi/") != std::string_view::npos;
    const bool matters = entry->severity == GPR_LOG_SEVERITY_ERROR && !of_handshake;
    Log(matters ? Level::kWarning : Level::kDebug, "gRPC: {}", entry->message);
  });
#endif
}

}  // namespace gpumemd::server
