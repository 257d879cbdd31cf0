#include "server/transport/grpc/context.h"

#include <grpc/grpc_security_constants.h>

#include "absl/strings/str_replace.h"
#include "common/base/metadata.h"
#include "common/base/sleep.h"
#include "common/status.h"

namespace gpumemd::server {

std::optional<std::string_view> GrpcContext::Metadata(std::string_view key) const {
  const auto& metadata = context_.client_metadata();
  const auto found = metadata.find({key.data(), key.size()});
  if (found == metadata.end()) return std::nullopt;
  return std::string_view(found->second.data(), found->second.size());
}

std::vector<std::string> GrpcContext::CertificateNames() const {
  std::vector<std::string> names;
  if (const auto connection = context_.auth_context()) {
    for (const char* kind : {GRPC_X509_SAN_PROPERTY_NAME, GRPC_X509_CN_PROPERTY_NAME}) {
      for (const grpc::string_ref& value : connection->FindPropertyValues(kind)) {
        names.emplace_back(value.data(), value.size());
      }
    }
  }
  return names;
}

std::string GrpcContext::Peer() const {
  const std::string peer = context_.peer();  // Such as "ipv4:10.0.0.7:41234".
  if (peer.starts_with("unix")) return "unix";
  return absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}});
}

grpc::Status GrpcContext::Conclude(const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  context_.AddTrailingMetadata(kReasonKey, std::string(ReasonName(ReasonOf(status))));
  return {static_cast<grpc::StatusCode>(status.code()), MessageOf(status)};
}

void WaitWhileAttached(const CallContext& context, const std::stop_token& stop,
                       absl::FunctionRef<bool()> keep_waiting) {
  // A blocked read would learn of the client's end at once, but its thread would take turns at
  // gRPC's polling and slow all other calls.
  while (keep_waiting() && !context.IsCancelled() &&
         SleepUnlessStopped(std::chrono::milliseconds(100), stop)) {
  }
}

}  // namespace gpumemd::server
