#include "server/transport/grpc/peer_service.h"

#include "absl/cleanup/cleanup.h"
#include "common/wire/transport.h"
#include "gpumemd/v1/peer.grpc.pb.h"
#include "server/dispatch/dispatcher.h"
#include "server/peers/description.h"
#include "server/persistence/checksum.h"
#include "server/persistence/file_io.h"
#include "server/transport/grpc/byte_streams.h"
#include "server/transport/grpc/context.h"
#include "server/transport/grpc/request_fields.h"

namespace gpumemd::server {
namespace {

// For each tenant. A read may hold a chunk on the heap, and the others little but their threads.
constexpr std::uint64_t kMaxPeerReads = 512;
constexpr std::uint64_t kMaxPeerCalls = 4096;
constexpr std::size_t kRecordPartBytes = 1 * kMiB;
constexpr int kDevicesPerMessage = 10'000;

ContentQuery QueryOf(const v1::ContentQuery& query) { return {query.key(), query.ticket()}; }

// One call of another daemon, whose tenant has been checked. Not thread-safe.
class PeerCall {
 public:
  using Clock = std::chrono::steady_clock;

  explicit PeerCall(const AuthenticatedCall& call)
      : engine_(call.engine),
        shares_(engine_.peers().shares()),
        tenant_(call.principal.tenant),
        context_(call.context) {}

  absl::Status FindContent(const v1::FindContentRequest& request,
                           v1::FindContentResponse& response) {
    response.set_instance(engine_.leases().instance());
    if (const auto ticket = shares_.Find(tenant_, QueryOf(request.content())))
      response.set_ticket(*ticket);
    return absl::OkStatus();
  }

  absl::Status AwaitVersion(const v1::AwaitVersionRequest& request,
                            v1::AwaitVersionResponse& response) {
    ASSIGN_OR_RETURN(
        const BundleTable::Entry bundle,
        engine_.bundles().WaitForVersion({tenant_, request.name()}, request.after_version(),
                                         DeadlineOf(request), [this] { return Interrupted(); }));
    response.set_version(bundle ? bundle->info.version : request.after_version());
    return absl::OkStatus();
  }

  absl::Status Hold(const v1::HoldRequest& request, grpc::ServerWriter<v1::HoldResponse>& writer) {
    const auto wait = [&] {
      return Heartbeat(request.heartbeat_ms(), [&] { return writer.Write({}); });
    };
    ASSIGN_OR_RETURN(std::shared_ptr<Share> share,
                     request.has_content()
                         ? shares_.OpenContent(tenant_, QueryOf(request.content()))
                         : shares_.OpenName({tenant_, request.name()}, wait));
    const Description description =
        request.has_content() ? Description() : Describe(share->bundle());
    // A caller that has stopped must not keep the memory, and a long write to it would block.
    if (description.record.size() > kRecordPartBytes) share = nullptr;
    if (!Send(description, writer)) return Gone();
    if (!share) {
      ASSIGN_OR_RETURN(share, shares_.OpenContent(tenant_, {description.digest}));
    }
    const Clock::time_point since = Clock::now();
    const auto is_wanted = [&] {
      return Clock::now() - std::max(since, share->last_read()) <
             2 * engine_.peers().options().timeout;
    };
    while (!share->abandoned() && is_wanted()) {
      RETURN_IF_ERROR(Sleep(std::chrono::milliseconds(10), [this] { return Interrupted(); }));
    }
    return absl::OkStatus();
  }

  absl::Status ReadChunks(const v1::ReadChunksRequest& request, RawStream& stream) {
    ChunksWanted wanted{QueryOf(request.content()),
                        {request.indices().begin(), request.indices().end()},
                        request.base_digest()};
    for (int i = 0; i + 1 < request.base_hashes_size(); i += 2) {
      wanted.base_hashes.push_back({request.base_hashes(i), request.base_hashes(i + 1)});
    }
    const auto send_heartbeat = [&] {
      return stream.Write(wire::FrameChunk({}, kDataField, {}, nullptr));
    };
    for (std::size_t position = 0; position < wanted.indices.size();) {
      RETURN_IF_ERROR(Heartbeat(request.heartbeat_ms(), send_heartbeat));
      ASSIGN_OR_RETURN(std::shared_ptr<Share> share, shares_.OpenContent(tenant_, wanted.content));
      ASSIGN_OR_RETURN(std::optional<OutgoingChunk> chunk, share->Read(wanted, position));
      share = nullptr;
      if (!chunk) continue;
      if (!stream.Write(Frame(*std::move(chunk)))) return Gone();
      last_sent_ = Clock::now();
      ++position;
    }
    return absl::OkStatus();
  }

 private:
  static constexpr int kDataField = v1::ReadChunksResponse::kDataFieldNumber;

  static absl::Status Gone() { return Error(Reason::kCancelled, "the other daemon has gone"); }

  absl::Status Interrupted() const { return context_.IsCancelled() ? Gone() : engine_.status(); }

  // Fails if the call is interrupted. Otherwise sends an empty message if one is due.
  absl::Status Heartbeat(std::uint64_t interval_ms, absl::FunctionRef<bool()> send) {
    RETURN_IF_ERROR(Interrupted());
    const std::chrono::milliseconds interval(std::clamp<std::uint64_t>(interval_ms, 20, 60'000));
    if (Clock::now() - last_sent_ < interval) return absl::OkStatus();
    last_sent_ = Clock::now();
    return send() ? absl::OkStatus() : Gone();
  }

  static bool Send(const Description& description, grpc::ServerWriter<v1::HoldResponse>& writer) {
    v1::HoldResponse message;
    const auto flush = [&] { return writer.Write(std::exchange(message, {})); };
    for (std::size_t offset = 0; offset < description.record.size(); offset += kRecordPartBytes) {
      if (offset > 0 && !flush()) return false;
      message.set_record(description.record.substr(offset, kRecordPartBytes));
    }
    for (const std::string& device : description.devices) {
      if (message.devices_size() == kDevicesPerMessage && !flush()) return false;
      message.add_devices(device);
    }
    message.set_held(true);
    message.set_digest(description.digest);
    message.set_record_checksum(Checksum(AsBytes(description.record)));
    return flush();
  }

  grpc::ByteBuffer Frame(OutgoingChunk chunk) const {
    const ChunkMessage& message = chunk.message;
    v1::ReadChunksResponse fields;
    fields.set_index(message.index);
    fields.mutable_hash()->Add(message.hash.begin(), message.hash.end());
    if (message.codec) fields.set_codec(static_cast<std::uint32_t>(*message.codec));
    fields.mutable_patch_sizes()->Add(message.patch_sizes.begin(), message.patch_sizes.end());
    const Bytes data = message.data.empty() ? Bytes() : message.data.front();
    sent_ += data.size();
    return wire::FrameChunk(fields.SerializeAsString(), kDataField, data,
                            data.empty() ? nullptr : engine_.lender().Lend(std::move(chunk.owner)));
  }

  Engine& engine_;
  ShareTable& shares_;
  const std::string& tenant_;
  const CallContext& context_;
  ByteCounter& sent_ = engine_.leases().TenantNamed(tenant_).transferred(Transfer::kToPeer);
  Clock::time_point last_sent_ = Clock::now();
};

class PeerService final : public v1::PeerService::Service {
 public:
  explicit PeerService(Dispatcher& dispatcher) : dispatcher_(dispatcher) {
    const auto* service = google::protobuf::DescriptorPool::generated_pool()->FindServiceByName(
        v1::PeerService::service_full_name());
    MarkMethodStreamed(
        service->FindMethodByName("ReadChunks")->index(),
        new grpc::internal::BidiStreamingHandler<PeerService, grpc::ByteBuffer, grpc::ByteBuffer>(
            &PeerService::ReadRawChunks, this));
  }

  grpc::Status FindContent(grpc::ServerContext* context, const v1::FindContentRequest* request,
                           v1::FindContentResponse* response) override {
    return Admit("FindContent", *context, *request,
                 [&](PeerCall& call) { return call.FindContent(*request, *response); });
  }

  grpc::Status AwaitVersion(grpc::ServerContext* context, const v1::AwaitVersionRequest* request,
                            v1::AwaitVersionResponse* response) override {
    return Admit("AwaitVersion", *context, *request,
                 [&](PeerCall& call) { return call.AwaitVersion(*request, *response); });
  }

  grpc::Status Hold(grpc::ServerContext* context, const v1::HoldRequest* request,
                    grpc::ServerWriter<v1::HoldResponse>* writer) override {
    return Admit("Hold", *context, *request,
                 [&](PeerCall& call) { return call.Hold(*request, *writer); });
  }

 private:
  // Runs `body` if the caller is known, and `counter` of its tenant is below `limit`.
  grpc::Status Count(std::string_view method, grpc::ServerContext& context,
                     BoundedCounter Tenant::* counter, std::uint64_t limit, Dispatcher::Body body) {
    const auto counted = [&](const AuthenticatedCall& call) -> absl::Status {
      RETURN_IF_ERROR(call.engine.status());
      BoundedCounter& calls = call.engine.leases().TenantNamed(call.principal.tenant).*counter;
      if (!calls.Add(limit)) return LimitReached("tenant", limit, "such calls of other daemons");
      const absl::Cleanup count_down = [&calls] { calls.Remove(); };
      return body(call);
    };
    GrpcContext call(context);
    return call.Conclude(dispatcher_.Admit({method, Role::kReadOnly}, call, counted));
  }

  static absl::Status AsTenant(const AuthenticatedCall& authenticated, const std::string& tenant,
                               absl::FunctionRef<absl::Status(PeerCall&)> body) {
    if (tenant != authenticated.principal.tenant) {
      return Error(Reason::kPermissionDenied,
                   "a copy never crosses tenants: it is for {}, and the credentials are of {}",
                   Quote(tenant), Quote(authenticated.principal.tenant));
    }
    PeerCall call(authenticated);
    return body(call);
  }

  template <typename Request>
  grpc::Status Admit(std::string_view method, grpc::ServerContext& context, const Request& request,
                     absl::FunctionRef<absl::Status(PeerCall&)> body) {
    return Count(
        method, context, &Tenant::peer_calls, kMaxPeerCalls,
        [&](const AuthenticatedCall& call) { return AsTenant(call, request.tenant(), body); });
  }

  grpc::Status ReadRawChunks(grpc::ServerContext* context, RawStream* stream) {
    const auto read = [stream](const AuthenticatedCall& authenticated) -> absl::Status {
      grpc::ByteBuffer buffer;
      v1::ReadChunksRequest request;
      if (!stream->Read(&buffer) || !wire::Parse(buffer, request)) {
        return Error(Reason::kInvalidArgument, "the message is not a ReadChunksRequest");
      }
      return AsTenant(authenticated, request.tenant(),
                      [&](PeerCall& call) { return call.ReadChunks(request, *stream); });
    };
    return Count("ReadChunks", *context, &Tenant::peer_reads, kMaxPeerReads, read);
  }

  Dispatcher& dispatcher_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakePeerService(Dispatcher& dispatcher) {
  return std::make_shared<PeerService>(dispatcher);
}

}  // namespace gpumemd::server
