// In place of server/device/log.cc, which is slow to compile and would bury libFuzzer's report.

#include "server/device/log.h"

namespace gpumemd::server {

void WriteLog(Level /*level*/, std::string_view /*message*/) {}

}  // namespace gpumemd::server
