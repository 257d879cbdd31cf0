#include "server/rpc/service.h"

#include <algorithm>

#include "common/wire/messages.h"
#include "gpumemd/v1/service.grpc.pb.h"
#include "server/rpc/handlers.h"
#include "server/rpc/streams.h"

namespace gpumemd::server {
namespace {

using grpc::ServerContext;

class Service final : public v1::DaemonService::Service {
 public:
  explicit Service(Engine& engine) : engine_(engine) {
    ServeRaw("Upload", ServeUpload);
    ServeRaw("Download", ServeDownload);
  }

  grpc::Status GetInfo(ServerContext* context, const v1::GetInfoRequest*,
                       v1::GetInfoResponse* response) override {
    return LeaseOptional(*context, *response, [&] {
      *response = wire::ToProto(engine_.GetInfo());
      return absl::OkStatus();
    });
  }

  grpc::Status ListDevices(ServerContext* context, const v1::ListDevicesRequest*,
                           v1::ListDevicesResponse* response) override {
    return LeaseOptional(*context, *response, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const auto devices, engine_.pools().ListDevices());
      for (const DeviceInfo& device : devices) *response->add_devices() = wire::ToProto(device);
      return absl::OkStatus();
    });
  }

  grpc::Status GetUsage(ServerContext* context, const v1::GetUsageRequest*,
                        v1::GetUsageResponse* response) override {
    return LeaseOptional(*context, *response, [&] {
      *response = wire::ToProto(engine_.GetUsage());
      return absl::OkStatus();
    });
  }

  grpc::Status OpenLease(ServerContext* context, const v1::OpenLeaseRequest* request,
                         v1::OpenLeaseResponse* response) override {
    return LeaseOptional(*context, *response, [&]() -> absl::Status {
      const std::chrono::milliseconds ttl(
          std::min<std::uint64_t>(request->ttl_ms(), LeaseTable::kLongestTtl.count()));
      ASSIGN_OR_RETURN(const auto lease,
                       engine_.leases().Open(
                           {kDefaultTenant, request->label(), ttl, request->end_on_disconnect()}));
      response->set_token(lease->token().ToString());
      response->set_ttl_ms(lease->options().ttl.count());
      return absl::OkStatus();
    });
  }

  grpc::Status KeepLease(ServerContext* context, const v1::KeepLeaseRequest*,
                         grpc::ServerWriter<v1::KeepLeaseResponse>* writer) override {
    const auto found = LeaseOf(engine_, *context);
    if (!found.ok()) return Conclude(*context, found.status());
    Lease& lease = **found;
    lease.Attach();
    writer->Write({});
    WaitWhileAttached(*context, lease.ended(), [] { return true; });
    if (lease.Detach()) engine_.leases().End(*found, "its client disconnected");
    return Conclude(*context, lease.status());
  }

  grpc::Status CloseLease(ServerContext* context, const v1::CloseLeaseRequest*,
                          v1::CloseLeaseResponse*) override {
    const auto lease = LeaseOf(engine_, *context);
    if (lease.ok()) engine_.leases().End(*lease, "it was closed");
    const bool had_ended = ReasonOf(lease.status()) == Reason::kLeaseEnded;
    return Conclude(*context, had_ended ? absl::OkStatus() : lease.status());
  }

#define GPUMEMD_SERVE(Name, field)                                                              \
  grpc::Status Name(ServerContext* context, const v1::Name##Request* request,                   \
                    v1::Name##Response* response) override {                                    \
    return Unary(*context, *response,                                                           \
                 [&](Caller& caller) { return Handlers(caller).Handle(*request, *response); }); \
  }
  GPUMEMD_UNARY_OPERATIONS(GPUMEMD_SERVE)
  GPUMEMD_SERVE(Batch, batch)
#undef GPUMEMD_SERVE

  grpc::Status Export(ServerContext* context, const v1::ExportRequest* request,
                      v1::ExportResponse* response) override {
    return Unary(*context, *response, [&](Caller& caller) {
      if (context->peer().starts_with("unix")) return Handlers(caller).Handle(*request, *response);
      return Error(Reason::kNotLocal, "mapping needs the daemon's local socket, and this is TCP");
    });
  }

  grpc::Status Publish(ServerContext* context, grpc::ServerReader<v1::PublishRequest>* reader,
                       v1::PublishResponse* response) override {
    return WithCall(*context, "Publish",
                    [&](Call& call) { return ServePublish(call, *reader, *response); });
  }

  grpc::Status Open(ServerContext* context, const v1::OpenRequest* request,
                    grpc::ServerWriter<v1::OpenResponse>* writer) override {
    return WithCall(*context, "Open",
                    [&](Call& call) { return ServeOpen(call, *request, *writer); });
  }

  grpc::Status List(ServerContext* context, const v1::ListRequest* request,
                    v1::ListResponse* response) override {
    return LeaseOptional(*context, *response, [&] {
      constexpr std::uint32_t kLargestPage = 1000;
      const std::uint32_t wanted = request->page_size();
      const BundleTable::Page page =
          engine_.bundles().List(kDefaultTenant, request->prefix(), request->page_token(),
                                 wanted == 0 ? kLargestPage : std::min(wanted, kLargestPage));
      for (const BundleInfo& info : page.bundles) *response->add_bundles() = wire::ToProto(info);
      if (page.more) response->set_next_page_token(page.bundles.back().name);
      return absl::OkStatus();
    });
  }

  grpc::Status Unpublish(ServerContext* context, const v1::UnpublishRequest* request,
                         v1::UnpublishResponse* response) override {
    return LeaseOptional(*context, *response, [&] {
      std::optional<std::uint64_t> expected;
      if (request->has_expected_version()) expected = request->expected_version();
      return engine_.bundles().Remove(kDefaultTenant, request->name(), expected);
    });
  }

 private:
  grpc::Status WithCall(ServerContext& context, std::string_view method,
                        absl::FunctionRef<absl::Status(Call&)> body) {
    const auto call = Call::Begin(engine_, context, method);
    return Conclude(context, call.ok() ? body(**call) : call.status());
  }

  // Runs `body` to fill `response`, or fills it as the original call did.
  grpc::Status Unary(ServerContext& context, google::protobuf::Message& response,
                     absl::FunctionRef<absl::Status(Caller&)> body) {
    return WithCall(context, response.GetDescriptor()->name(), [&](Call& call) -> absl::Status {
      bool ran = false;
      const auto run = [&]() -> absl::StatusOr<std::string> {
        ran = true;
        RETURN_IF_ERROR(body(call.caller()));
        return response.SerializeAsString();
      };
      ASSIGN_OR_RETURN(const std::string reply, call.Once<std::string>(run));
      if (!ran) response.ParseFromString(reply);
      return absl::OkStatus();
    });
  }

  grpc::Status LeaseOptional(ServerContext& context, google::protobuf::Message& response,
                             absl::FunctionRef<absl::Status()> body) {
    if (NamesLease(context)) return Unary(context, response, [&](Caller&) { return body(); });
    const absl::Status status = engine_.status();
    return Conclude(context, status.ok() ? body() : status);
  }

  // Replaces a streaming method's generated handler with one that sees undecoded messages.
  void ServeRaw(const char* method, absl::Status (*serve)(Call&, RawStream&)) {
    const auto* service = google::protobuf::DescriptorPool::generated_pool()->FindServiceByName(
        v1::DaemonService::service_full_name());
    const auto handle = [method, serve](Service* self, ServerContext* context, RawStream* stream) {
      return self->WithCall(*context, method, [&](Call& call) { return serve(call, *stream); });
    };
    MarkMethodStreamed(
        service->FindMethodByName(method)->index(),
        new grpc::internal::BidiStreamingHandler<Service, grpc::ByteBuffer, grpc::ByteBuffer>(
            handle, this));
  }

  Engine& engine_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeService(Engine& engine) {
  return std::make_shared<Service>(engine);
}

}  // namespace gpumemd::server
