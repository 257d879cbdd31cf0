#include "client/cpp/session/lease.h"

#include <grpcpp/impl/codegen/proto_utils.h>
#include <unistd.h>

#include <cerrno>

#include "client/cpp/session/transport.h"
#include "common/base/metadata.h"
#include "common/status.h"
#include "common/wire/messages.h"

namespace gpumemd::internal {

// An open KeepLease call. Nobody reads from it: the daemon only needs to see it end.
struct Lease::Attachment {
  Attempt attempt;
  std::unique_ptr<grpc::ClientReader<v1::KeepLeaseResponse>> reader;
};

Lease::Lease() = default;

Lease::~Lease() { Detach(); }

absl::StatusOr<std::unique_ptr<Lease>> Lease::Open(Transport& transport,
                                                   const ClientOptions& options) {
  const auto call = [&](const char* path, const auto& request, auto& response) {
    return transport.Run({.timeout = options.timeout, .diagnose_tls = true},
                         [&](Attempt& attempt) { return attempt.Unary(path, request, response); });
  };
  v1::GetInfoResponse info;
  RETURN_IF_ERROR(call("/gpumemd.v1.DaemonService/GetInfo", v1::GetInfoRequest(), info));

  RETURN_IF_ERROR(ExpectUtf8("the label", options.label));
  v1::OpenLeaseRequest request;
  request.set_ttl_ms(options.ttl.count());
  request.set_end_on_disconnect(transport.address().is_unix());
  request.set_label(options.label.empty()
                        ? fmt::format("{:.200}[{}]", program_invocation_short_name, ::getpid())
                        : options.label);
  v1::OpenLeaseResponse granted;
  RETURN_IF_ERROR(call("/gpumemd.v1.DaemonService/OpenLease", request, granted));

  std::unique_ptr<Lease> lease(new Lease);
  lease->info_ = wire::FromProto(info);
  lease->token_ = granted.token();
  lease->ttl_ = std::chrono::milliseconds(granted.ttl_ms());
  if (transport.address().is_unix()) RETURN_IF_ERROR(lease->Attach(transport));
  return lease;
}

absl::Status Lease::Attach(Transport& transport) {
  ASSIGN_OR_RETURN(const auto channel, transport.Channel(0));
  std::unique_ptr<Attachment> attachment(new Attachment{{channel}});
  transport.Authorize(attachment->attempt);
  attachment->attempt.context.AddMetadata(kLeaseKey, token_);
  attachment->reader = attachment->attempt.Reader<v1::KeepLeaseResponse>(
      "/gpumemd.v1.DaemonService/KeepLease", v1::KeepLeaseRequest());
  if (v1::KeepLeaseResponse attached; !attachment->reader->Read(&attached)) {
    return transport.Interpret(attachment->reader->Finish(), attachment->attempt.context);
  }
  attachment_ = std::move(attachment);
  return absl::OkStatus();
}

void Lease::Detach() {
  if (!attachment_) return;
  attachment_->attempt.context.TryCancel();
  std::ignore = attachment_->reader->Finish();
  attachment_.reset();
}

}  // namespace gpumemd::internal
