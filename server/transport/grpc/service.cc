// For each method of the service: the role that it needs, how it is admitted, and what serves it.

#include "server/transport/grpc/service.h"

#include "gpumemd/v1/service.grpc.pb.h"
#include "server/dispatch/dispatcher.h"
#include "server/transport/grpc/bundle_calls.h"
#include "server/transport/grpc/byte_streams.h"
#include "server/transport/grpc/context.h"
#include "server/transport/grpc/daemon_calls.h"
#include "server/transport/grpc/tier_calls.h"
#include "server/transport/handlers/handlers.h"

namespace gpumemd::server {
namespace {

using grpc::ServerContext;

// What read-only credentials may do with these follows from their lease and its handles.
absl::Status ServeOperation(Call& call, const auto& request, auto& response) {
  return Handlers(call.caller()).Handle(request, response);
}

absl::Status ServeExport(Call& call, const v1::ExportRequest& request,
                         v1::ExportResponse& response) {
  RETURN_IF_ERROR(call.authenticated().ExpectMayMap());
  return ServeOperation(call, request, response);
}

// Saves and restores a response.
struct ProtobufReply {
  std::string operator()() const { return message.SerializeAsString(); }
  bool operator()(const std::string& saved) const { return message.ParseFromString(saved); }
  // Valid while this is.
  Dispatcher::Reply Get() const { return {*this, *this}; }

  google::protobuf::Message& message;
};

class Service final : public v1::DaemonService::Service {
 public:
  Service(Dispatcher& dispatcher, const TcpConnections& connections)
      : dispatcher_(dispatcher), connections_(connections) {
    ServeRaw("Upload", ServeUpload);
    ServeRaw("Download", ServeDownload);
  }

#define GPUMEMD_METHOD(Name, role, Admit, Serve)                                     \
  grpc::Status Name(ServerContext* context, const v1::Name##Request* request,        \
                    v1::Name##Response* response) override {                         \
    const auto serve = [&](auto& call) { return Serve(call, *request, *response); }; \
    return Admit({#Name, Role::role}, *context, *response, serve);                   \
  }
  GPUMEMD_METHOD(GetInfo, kReadOnly, LeaseOptional, ServeGetInfo)
  GPUMEMD_METHOD(ListDevices, kReadOnly, LeaseOptional, ServeListDevices)
  GPUMEMD_METHOD(GetUsage, kReadOnly, LeaseOptional, ServeGetUsage)
  GPUMEMD_METHOD(OpenLease, kReadOnly, LeaseOptional, ServeOpenLease)
  GPUMEMD_METHOD(ListLeases, kReadOnly, LeaseOptional, ServeListLeases)
  GPUMEMD_METHOD(EndLease, kAdmin, LeaseOptional, ServeEndLease)

  GPUMEMD_METHOD(List, kReadOnly, LeaseOptional, ServeList)
  GPUMEMD_METHOD(DescribeBundle, kReadOnly, LeaseOptional, ServeDescribeBundle)
  GPUMEMD_METHOD(Unpublish, kReadWrite, LeaseOptional, ServeUnpublish)
  GPUMEMD_METHOD(WaitForVersion, kReadOnly, Unary, ServeWaitForVersion)
  GPUMEMD_METHOD(GetDigest, kReadOnly, Unary, ServeGetDigest)
  GPUMEMD_METHOD(Claim, kReadWrite, Unary, ServeClaim)
  GPUMEMD_METHOD(Move, kReadWrite, Unary, ServeMove)

  GPUMEMD_METHOD(Lock, kReadWrite, Unary, ServeLock)
  GPUMEMD_METHOD(Unlock, kReadWrite, Unary, ServeUnlock)
  GPUMEMD_METHOD(Demote, kReadWrite, Unary, ServeDemote)
  GPUMEMD_METHOD(MakeRoom, kReadOnly, Unary, ServeMakeRoom)
  GPUMEMD_METHOD(Offer, kReadOnly, Unary, ServeOffer)
  GPUMEMD_METHOD(AwaitRecall, kReadOnly, Unary, ServeAwaitRecall)

  GPUMEMD_METHOD(Export, kReadOnly, Unary, ServeExport)
  GPUMEMD_METHOD(Batch, kReadOnly, Unary, ServeOperation)
#define GPUMEMD_OPERATION(Name, field) GPUMEMD_METHOD(Name, kReadOnly, Unary, ServeOperation)
  GPUMEMD_UNARY_OPERATIONS(GPUMEMD_OPERATION)
#undef GPUMEMD_OPERATION
#undef GPUMEMD_METHOD

  // These two are not counted, so that a lease with all its calls in flight can still use them.
  grpc::Status KeepLease(ServerContext* context, const v1::KeepLeaseRequest* request,
                         grpc::ServerWriter<v1::KeepLeaseResponse>* writer) override {
    const auto serve = [&](const AuthenticatedCall& authenticated) {
      return ServeKeepLease(authenticated, *request, *writer, dispatcher_, connections_,
                            cancellations_);
    };
    return Admit({"KeepLease", Role::kReadOnly}, *context, serve);
  }

  grpc::Status CloseLease(ServerContext* context, const v1::CloseLeaseRequest*,
                          v1::CloseLeaseResponse*) override {
    return Admit({"CloseLease", Role::kReadOnly}, *context, ServeCloseLease);
  }

  grpc::Status Publish(ServerContext* context, grpc::ServerReader<v1::PublishRequest>* reader,
                       v1::PublishResponse* response) override {
    const auto serve = [&](Call& call) { return ServePublish(call, *reader, *response); };
    return WithLease({"Publish", Role::kReadWrite}, *context, serve);
  }

  grpc::Status Open(ServerContext* context, const v1::OpenRequest* request,
                    grpc::ServerWriter<v1::OpenResponse>* writer) override {
    const auto serve = [&](Call& call) { return ServeOpen(call, *request, *writer); };
    return WithLease({"Open", Role::kReadOnly}, *context, serve);
  }

  grpc::Status Load(ServerContext* context, const v1::LoadRequest* request,
                    grpc::ServerWriter<v1::LoadResponse>* writer) override {
    const auto serve = [&](Call& call) { return ServeLoad(call, *request, *writer); };
    return WithLease({"Load", Role::kReadWrite}, *context, serve);
  }

 private:
  using Method = Dispatcher::Method;
  using Message = google::protobuf::Message;

  // These four are the dispatcher's methods of the same names, for gRPC.
  grpc::Status Admit(Method method, ServerContext& context, Dispatcher::Body body) {
    GrpcContext call(context);
    return call.Conclude(dispatcher_.Admit(method, call, body));
  }

  grpc::Status WithLease(Method method, ServerContext& context, Dispatcher::LeasedBody body) {
    GrpcContext call(context);
    return call.Conclude(dispatcher_.WithLease(method, call, body));
  }

  grpc::Status Unary(Method method, ServerContext& context, Message& response,
                     Dispatcher::LeasedBody body) {
    GrpcContext call(context);
    return call.Conclude(dispatcher_.Unary(method, call, ProtobufReply{response}.Get(), body));
  }

  grpc::Status LeaseOptional(Method method, ServerContext& context, Message& response,
                             Dispatcher::Body body) {
    GrpcContext call(context);
    return call.Conclude(
        dispatcher_.LeaseOptional(method, call, ProtobufReply{response}.Get(), body));
  }

  // Replaces a streaming method's generated handler with one that sees undecoded messages.
  void ServeRaw(const char* method, absl::Status (*serve)(Call&, RawStream&)) {
    const auto* service = google::protobuf::DescriptorPool::generated_pool()->FindServiceByName(
        v1::DaemonService::service_full_name());
    const auto handle = [method, serve](Service* self, ServerContext* context, RawStream* stream) {
      return self->WithLease({method, Role::kReadOnly}, *context,
                             [&](Call& call) { return serve(call, *stream); });
    };
    MarkMethodStreamed(
        service->FindMethodByName(method)->index(),
        new grpc::internal::BidiStreamingHandler<Service, grpc::ByteBuffer, grpc::ByteBuffer>(
            handle, this));
  }

  Dispatcher& dispatcher_;
  const TcpConnections& connections_;
  CancellationWatch cancellations_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeService(Dispatcher& dispatcher,
                                           const TcpConnections& connections) {
  return std::make_shared<Service>(dispatcher, connections);
}

}  // namespace gpumemd::server
