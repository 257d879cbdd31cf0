#pragma once

namespace gpumemd::server {

// Sends gRPC's own messages through the daemon's log, so that they have its format and its level.
void CaptureGrpcLog();

}  // namespace gpumemd::server
