#include "server/rpc/service.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "common/wire/messages.h"
#include "gpumemd/v1/service.grpc.pb.h"
#include "server/rpc/handlers.h"
#include "server/rpc/streams.h"
#include "server/transfer/move.h"

namespace gpumemd::server {
namespace {

using grpc::ServerContext;

constexpr std::size_t kLargestPage = 1000;

std::size_t PageSize(std::size_t wanted) {
  return wanted == 0 ? kLargestPage : std::min(wanted, kLargestPage);
}

BundleTable::Deadline After(std::uint64_t wait_ms) {
  constexpr std::uint64_t kLongestMs = 60'000;
  return std::chrono::steady_clock::now() +
         std::chrono::milliseconds(std::min(wait_ms, kLongestMs));
}

// "unix", or "10.0.0.7:41234" from gRPC's "ipv4:10.0.0.7:41234".
std::string PeerOf(const ServerContext& context) {
  const std::string peer = context.peer();
  if (peer.starts_with("unix")) return "unix";
  return absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}});
}

// The tenant whose usage and leases `who` sees; none stands for all.
std::optional<std::string> Horizon(const Principal& who) {
  return who.role == Role::kAdmin ? std::nullopt : std::optional(who.tenant);
}

// Every method goes through Admit, and says there which role it needs.
class Service final : public v1::DaemonService::Service {
 public:
  Service(Engine& engine, Hooks hooks) : engine_(engine), hooks_(std::move(hooks)) {
    ServeRaw("Upload", ServeUpload);
    ServeRaw("Download", ServeDownload);
  }

  grpc::Status GetInfo(ServerContext* context, const v1::GetInfoRequest*,
                       v1::GetInfoResponse* response) override {
    return LeaseOptional({*context, "GetInfo"}, *response, [&](const Principal& who) {
      *response = wire::ToProto(engine_.GetInfo(who));
      return absl::OkStatus();
    });
  }

  grpc::Status ListDevices(ServerContext* context, const v1::ListDevicesRequest*,
                           v1::ListDevicesResponse* response) override {
    return LeaseOptional({*context, "ListDevices"}, *response,
                         [&](const Principal&) -> absl::Status {
                           ASSIGN_OR_RETURN(const auto devices, engine_.pools().ListDevices());
                           for (const DeviceInfo& device : devices)
                             *response->add_devices() = wire::ToProto(device);
                           return absl::OkStatus();
                         });
  }

  grpc::Status GetUsage(ServerContext* context, const v1::GetUsageRequest*,
                        v1::GetUsageResponse* response) override {
    return LeaseOptional({*context, "GetUsage"}, *response, [&](const Principal& who) {
      *response = wire::ToProto(engine_.GetUsage(Horizon(who)));
      return absl::OkStatus();
    });
  }

  grpc::Status OpenLease(ServerContext* context, const v1::OpenLeaseRequest* request,
                         v1::OpenLeaseResponse* response) override {
    return LeaseOptional(
        {*context, "OpenLease"}, *response, [&](const Principal& who) -> absl::Status {
          const std::chrono::milliseconds ttl(
              std::min<std::uint64_t>(request->ttl_ms(), LeaseTable::kLongestTtl.count()));
          ASSIGN_OR_RETURN(const auto lease,
                           engine_.leases().Open({.tenant = who.tenant,
                                                  .label = request->label(),
                                                  .ttl = ttl,
                                                  .end_on_disconnect = request->end_on_disconnect(),
                                                  .peer = PeerOf(*context),
                                                  .read_only = who.role == Role::kReadOnly}));
          response->set_token(lease->token().ToString());
          response->set_ttl_ms(lease->options().ttl.count());
          return absl::OkStatus();
        });
  }

  grpc::Status KeepLease(ServerContext* context, const v1::KeepLeaseRequest*,
                         grpc::ServerWriter<v1::KeepLeaseResponse>* writer) override {
    return Admit({*context, "KeepLease"}, [&](const Principal& who) -> absl::Status {
      ASSIGN_OR_RETURN(const auto lease, LeaseOf(engine_, who, *context));
      RETURN_IF_ERROR(lease->Attach());
      writer->Write({});
      WaitWhileAttached(*context, lease->ended(), [] { return true; });
      absl::Status status = lease->status();
      if (lease->Detach()) engine_.leases().End(lease, "its client disconnected");
      return status;
    });
  }

  grpc::Status CloseLease(ServerContext* context, const v1::CloseLeaseRequest*,
                          v1::CloseLeaseResponse*) override {
    return Admit({*context, "CloseLease"}, [&](const Principal& who) {
      const auto lease = LeaseOf(engine_, who, *context);
      if (lease.ok()) engine_.leases().End(*lease, "it was closed");
      return ReasonOf(lease.status()) == Reason::kLeaseEnded ? absl::OkStatus() : lease.status();
    });
  }

  grpc::Status ListLeases(ServerContext* context, const v1::ListLeasesRequest* request,
                          v1::ListLeasesResponse* response) override {
    return LeaseOptional({*context, "ListLeases"}, *response, [&](const Principal& who) {
      std::uint64_t last = 0;
      if (!request->page_token().empty() && !absl::SimpleAtoi(request->page_token(), &last)) {
        return Error(Reason::kInvalidArgument, "the page token is not one that gpumemd made");
      }
      for (const auto& holder : engine_.leases().Holders(Horizon(who))) {
        if (holder->identity().id <= last) continue;
        if (std::cmp_equal(response->leases_size(), PageSize(request->page_size()))) {
          response->set_next_page_token(std::to_string(last));
          break;
        }
        *response->add_leases() = wire::ToProto(holder->Describe());
        last = holder->identity().id;
      }
      return absl::OkStatus();
    });
  }

  grpc::Status EndLease(ServerContext* context, const v1::EndLeaseRequest* request,
                        v1::EndLeaseResponse* response) override {
    return LeaseOptional({*context, "EndLease", Role::kAdmin}, *response, [&](const Principal&) {
      const std::shared_ptr<Lease> lease = engine_.leases().Find(request->id());
      if (!lease) {
        return Error(Reason::kLeaseEnded, "lease {} has ended, or never existed", request->id());
      }
      engine_.leases().End(lease, "an admin ended it");
      return absl::OkStatus();
    });
  }

  // What read-only credentials may do with these follows from their lease and its handles.
#define GPUMEMD_SERVE(Name, field)                                                 \
  grpc::Status Name(ServerContext* context, const v1::Name##Request* request,      \
                    v1::Name##Response* response) override {                       \
    return Unary({*context, #Name}, *response, [&](Call& call, const Principal&) { \
      return Handlers(call.caller()).Handle(*request, *response);                  \
    });                                                                            \
  }
  GPUMEMD_UNARY_OPERATIONS(GPUMEMD_SERVE)
  GPUMEMD_SERVE(Batch, batch)
#undef GPUMEMD_SERVE

  grpc::Status Export(ServerContext* context, const v1::ExportRequest* request,
                      v1::ExportResponse* response) override {
    return Unary({*context, "Export"}, *response, [&](Call& call, const Principal& who) {
      if (PeerOf(*context) != "unix") {
        return Error(Reason::kNotLocal, "mapping needs the daemon's local socket, and this is TCP");
      }
      if (!who.may_map) {
        return Error(Reason::kPermissionDenied, "tenant {} may not map memory", Quote(who.tenant));
      }
      return Handlers(call.caller()).Handle(*request, *response);
    });
  }

  grpc::Status Publish(ServerContext* context, grpc::ServerReader<v1::PublishRequest>* reader,
                       v1::PublishResponse* response) override {
    return WithCall({*context, "Publish", Role::kReadWrite}, [&](Call& call, const Principal&) {
      return ServePublish(call, *reader, *response);
    });
  }

  grpc::Status Open(ServerContext* context, const v1::OpenRequest* request,
                    grpc::ServerWriter<v1::OpenResponse>* writer) override {
    return WithCall({*context, "Open"}, [&](Call& call, const Principal&) {
      return ServeOpen(call, *request, *writer);
    });
  }

  grpc::Status List(ServerContext* context, const v1::ListRequest* request,
                    v1::ListResponse* response) override {
    return LeaseOptional({*context, "List"}, *response, [&](const Principal& who) {
      const std::size_t size = PageSize(request->page_size());
      auto page =
          engine_.bundles().List(who.tenant, request->prefix(), request->page_token(), size + 1);
      if (page.size() > size) {
        page.pop_back();
        response->set_next_page_token(page.back()->info.name);
      }
      const auto holders = engine_.leases().Holders(who.tenant);
      for (const auto& bundle : page) {
        *response->add_bundles() = wire::ToProto(bundle->Describe(holders, 0).bundle);
      }
      return absl::OkStatus();
    });
  }

  grpc::Status Unpublish(ServerContext* context, const v1::UnpublishRequest* request,
                         v1::UnpublishResponse* response) override {
    return LeaseOptional(
        {*context, "Unpublish", Role::kReadWrite}, *response, [&](const Principal& who) {
          const auto updated =
              engine_.bundles().Remove({who.tenant, request->name()}, ExpectedVersion(*request));
          response->set_keeper_updated(updated.value_or(false));
          return updated.status();
        });
  }

  grpc::Status DescribeBundle(ServerContext* context, const v1::DescribeBundleRequest* request,
                              v1::DescribeBundleResponse* response) override {
    return LeaseOptional(
        {*context, "DescribeBundle"}, *response, [&](const Principal& who) -> absl::Status {
          ASSIGN_OR_RETURN(const auto bundle, engine_.bundles().Get({who.tenant, request->name()}));
          *response =
              wire::ToProto(bundle->Describe(engine_.leases().Holders(who.tenant), kLargestPage));
          return absl::OkStatus();
        });
  }

  grpc::Status Load(ServerContext* context, const v1::LoadRequest* request,
                    grpc::ServerWriter<v1::LoadResponse>* writer) override {
    return WithCall({*context, "Load", Role::kReadWrite}, [&](Call& call, const Principal& who) {
      return ServeLoad(call, who, *request, *writer);
    });
  }

  grpc::Status Claim(ServerContext* context, const v1::ClaimRequest* request,
                     v1::ClaimResponse* response) override {
    return Unary({*context, "Claim", Role::kReadWrite}, *response,
                 [&](Call& call, const Principal&) -> absl::Status {
                   call.EndWithConnection();
                   ASSIGN_OR_RETURN(
                       const Claimed claimed,
                       call.caller().TakeClaim(request->name(), After(request->wait_ms())));
                   if (const auto* id = std::get_if<std::string>(&claimed))
                     response->set_claim(*id);
                   if (const auto* bundle = std::get_if<BundleInfo>(&claimed)) {
                     *response->mutable_bundle() = wire::ToProto(*bundle);
                   }
                   return absl::OkStatus();
                 });
  }

  grpc::Status WaitForVersion(ServerContext* context, const v1::WaitForVersionRequest* request,
                              v1::WaitForVersionResponse* response) override {
    return Unary(
        {*context, "WaitForVersion"}, *response, [&](Call& call, const Principal&) -> absl::Status {
          call.EndWithConnection();
          ASSIGN_OR_RETURN(const auto bundle,
                           call.caller().WaitForVersion(request->name(), request->after_version(),
                                                        After(request->wait_ms())));
          if (bundle) *response->mutable_bundle() = wire::ToProto(*bundle);
          return absl::OkStatus();
        });
  }

  grpc::Status Move(ServerContext* context, const v1::MoveRequest* request,
                    v1::MoveResponse* response) override {
    return Unary({*context, "Move", Role::kReadWrite}, *response,
                 [&](Call& call, const Principal&) -> absl::Status {
                   ASSIGN_OR_RETURN(const BundleInfo bundle,
                                    server::Move(call.caller(), request->name(), request->device(),
                                                 ExpectedVersion(*request)));
                   *response->mutable_bundle() = wire::ToProto(bundle);
                   return absl::OkStatus();
                 });
  }

 private:
  struct Arrival {
    ServerContext& context;
    std::string_view method;
    Role needed = Role::kReadOnly;
  };
  using Body = absl::FunctionRef<absl::Status(const Principal&)>;
  using LeasedBody = absl::FunctionRef<absl::Status(Call&, const Principal&)>;

  grpc::Status Admit(const Arrival& arrival, Body body) const {
    const auto start = std::chrono::steady_clock::now();
    const absl::Status status = [&]() -> absl::Status {
      ASSIGN_OR_RETURN(const auto who, hooks_.identify(arrival.context));
      if (who->role >= arrival.needed) return body(*who);
      return Error(Reason::kPermissionDenied, "{} needs the role {}, and the credentials are {}",
                   arrival.method, RoleName(arrival.needed), RoleName(who->role));
    }();
    if (hooks_.observe) {
      hooks_.observe(arrival.method, status, std::chrono::steady_clock::now() - start);
    }
    return Conclude(arrival.context, status);
  }

  grpc::Status WithCall(const Arrival& arrival, LeasedBody body) {
    return Admit(arrival, [&](const Principal& who) -> absl::Status {
      ASSIGN_OR_RETURN(const auto call, Call::Begin(engine_, who, arrival.context, arrival.method));
      return body(*call, who);
    });
  }

  // Runs `body` to fill `response`, or fills it as the original call did.
  grpc::Status Unary(const Arrival& arrival, google::protobuf::Message& response, LeasedBody body) {
    return WithCall(arrival, [&](Call& call, const Principal& who) -> absl::Status {
      if (!call.sequenced()) return body(call, who);
      bool ran = false;
      const auto run = [&]() -> absl::StatusOr<std::string> {
        ran = true;
        RETURN_IF_ERROR(body(call, who));
        return response.SerializeAsString();
      };
      ASSIGN_OR_RETURN(const std::string reply, call.Once<std::string>(run));
      if (!ran) response.ParseFromString(reply);
      return absl::OkStatus();
    });
  }

  grpc::Status LeaseOptional(const Arrival& arrival, google::protobuf::Message& response,
                             Body body) {
    if (NamesLease(arrival.context)) {
      return Unary(arrival, response, [&](Call&, const Principal& who) { return body(who); });
    }
    return Admit(arrival, [&](const Principal& who) {
      RETURN_IF_ERROR(engine_.status());
      Tally& calls = LeaselessCallsOf(who.tenant);
      const std::uint64_t limit = engine_.limits().calls_in_flight;
      if (!calls.Add(limit))
        return LimitReached("tenant", limit, "calls without a lease in flight");
      const absl::Cleanup count_down = [&calls] { calls.Remove(); };
      return body(who);
    });
  }

  Tally& LeaselessCallsOf(const std::string& tenant) {
    const std::lock_guard lock(mutex_);
    return leaseless_calls_[tenant];
  }

  // Replaces a streaming method's generated handler with one that sees undecoded messages.
  void ServeRaw(const char* method, absl::Status (*serve)(Call&, RawStream&)) {
    const auto* service = google::protobuf::DescriptorPool::generated_pool()->FindServiceByName(
        v1::DaemonService::service_full_name());
    const auto handle = [method, serve](Service* self, ServerContext* context, RawStream* stream) {
      return self->WithCall({*context, method},
                            [&](Call& call, const Principal&) { return serve(call, *stream); });
    };
    MarkMethodStreamed(
        service->FindMethodByName(method)->index(),
        new grpc::internal::BidiStreamingHandler<Service, grpc::ByteBuffer, grpc::ByteBuffer>(
            handle, this));
  }

  Engine& engine_;
  const Hooks hooks_;

  std::mutex mutex_;  // Guards what follows.
  std::map<std::string, Tally> leaseless_calls_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeService(Engine& engine, Hooks hooks) {
  return std::make_shared<Service>(engine, std::move(hooks));
}

}  // namespace gpumemd::server
