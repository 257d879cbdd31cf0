#include "server/transport/grpc/grpc_log.h"

#include <grpcpp/version_info.h>

#include "server/log/log.h"

#define GPUMEMD_GRPC_LOGS_THROUGH_ABSEIL (GRPC_CPP_VERSION_MINOR >= 65)
#if GPUMEMD_GRPC_LOGS_THROUGH_ABSEIL
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink_registry.h"
#else
#include <grpc/support/log.h>
#endif

namespace gpumemd::server {
namespace {

void Forward(std::string_view file, bool is_error, std::string_view message) {
  // Anyone can fail a handshake, at any rate.
  const bool of_handshake = file.find("/tsi/") != std::string_view::npos;
  Log(is_error && !of_handshake ? Level::kWarning : Level::kDebug, "gRPC: {}", message);
}

}  // namespace

void CaptureGrpcLog() {
#if GPUMEMD_GRPC_LOGS_THROUGH_ABSEIL
  struct Sink final : absl::LogSink {
    void Send(const absl::LogEntry& entry) override {
      Forward(entry.source_filename(), entry.log_severity() >= absl::LogSeverity::kError,
              entry.text_message());
    }
  };
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(new Sink);  // gRPC's threads may log until the process has ended.
#else
  gpr_set_log_function([](gpr_log_func_args* entry) {
    Forward(entry->file, entry->severity == GPR_LOG_SEVERITY_ERROR, entry->message);
  });
#endif
}

}  // namespace gpumemd::server
