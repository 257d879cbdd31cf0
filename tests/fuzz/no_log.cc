// In place of server/log/log.cc, which is slow to compile and would bury libFuzzer's report.

#include "server/log/log.h"

namespace gpumemd::server {

void WriteLog(Level /*level*/, std::string_view /*message*/) {}

}  // namespace gpumemd::server
