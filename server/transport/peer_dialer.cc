#include "server/transport/peer_dialer.h"

#include <grpc/grpc.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "common/base/small_file.h"
#include "common/status.h"
#include "common/wire/transport.h"
#include "gpumemd/v1/peer.pb.h"
#include "server/persistence/checksum.h"
#include "server/persistence/file_io.h"
#include "server/transport/grpc/outgoing_call.h"

namespace gpumemd::server {
namespace {

// A chunk that does not shrink, and its other fields.
constexpr int kLargestPeerMessage = packing::kChunkBytes + (64 * kKiB);

// A daemon may wait for a source that throttles it, or hash a bundle on its disk. After this many
// heartbeats and nothing else, which is 40 timeouts, it is taken to hang.
constexpr int kMostHeartbeats = 120;

void SetQuery(v1::ContentQuery& message, const ContentQuery& query) {
  message.set_key(query.key);
  message.set_ticket(query.ticket);
}

class GrpcPeerLink final : public PeerLink {
 public:
  GrpcPeerLink(OutgoingCall::Route route, std::string tenant)
      : route_(std::move(route)), tenant_(std::move(tenant)) {}

  absl::StatusOr<ContentStatus> FindContent(const ContentQuery& query,
                                            Interrupt interrupt) override {
    v1::FindContentRequest request;
    SetQuery(*request.mutable_content(), query);
    ASSIGN_OR_RETURN(const auto response,
                     Next<v1::FindContentResponse>(*Begin("FindContent", request), interrupt));
    return ContentStatus{response.instance(),
                         response.has_ticket() ? std::optional(response.ticket()) : std::nullopt};
  }

  absl::StatusOr<std::uint64_t> AwaitVersion(const std::string& name, std::uint64_t after,
                                             Interrupt interrupt) override {
    v1::AwaitVersionRequest request;
    request.set_name(name);
    request.set_after_version(after);
    request.set_wait_ms(HeartbeatMs());
    ASSIGN_OR_RETURN(const auto response,
                     Next<v1::AwaitVersionResponse>(*Begin("AwaitVersion", request), interrupt));
    return response.version();
  }

  absl::StatusOr<Description> HoldName(const std::string& name, Interrupt interrupt) override {
    v1::HoldRequest request;
    request.set_name(name);
    return Hold(request, interrupt);
  }

  absl::Status HoldContent(const ContentQuery& query, Interrupt interrupt) override {
    v1::HoldRequest request;
    SetQuery(*request.mutable_content(), query);
    return Hold(request, interrupt).status();
  }

  absl::Status ReadChunks(const ChunksWanted& wanted,
                          absl::FunctionRef<absl::Status(const ChunkMessage&)> take,
                          Interrupt interrupt) override {
    v1::ReadChunksRequest request;
    SetQuery(*request.mutable_content(), wanted.content);
    request.mutable_indices()->Add(wanted.indices.begin(), wanted.indices.end());
    request.set_base_digest(wanted.base_digest);
    for (const ChunkHash& hash : wanted.base_hashes)
      request.mutable_base_hashes()->Add(hash.begin(), hash.end());
    request.set_heartbeat_ms(HeartbeatMs());
    const auto call = Begin("ReadChunks", request);
    for (int heartbeats = 0; heartbeats < kMostHeartbeats; ++heartbeats) {
      grpc::ByteBuffer buffer;
      ASSIGN_OR_RETURN(const bool more, call->Read(buffer, interrupt));
      if (!more) return absl::OkStatus();
      const auto received = wire::ParseChunk(buffer, v1::ReadChunksResponse::kDataFieldNumber);
      v1::ReadChunksResponse fields;
      if (!received.ok() || !fields.ParseFromString(received->other_fields)) return Garbled();
      if (fields.hash().empty()) continue;
      if (fields.hash_size() != 2 ||
          fields.codec() > static_cast<std::uint32_t>(packing::kLastCodec))
        return Garbled();
      ChunkMessage message{fields.index(),
                           {fields.hash(0), fields.hash(1)},
                           std::nullopt,
                           {fields.patch_sizes().begin(), fields.patch_sizes().end()},
                           received->payload};
      if (fields.has_codec()) message.codec = static_cast<packing::Codec>(fields.codec());
      RETURN_IF_ERROR(take(message));
      heartbeats = 0;
    }
    return Stuck();
  }

 private:
  std::uint64_t HeartbeatMs() const { return route_.timeout.count() / 3; }

  absl::Status Stuck() const {
    return Error(Reason::kUnreachable, "gpumemd at {} answers, but gets no further", route_.peer);
  }

  absl::Status Garbled() const {
    return Error(Reason::kUnreachable, "wrong bytes from {}: a message is malformed", route_.peer);
  }

  std::unique_ptr<OutgoingCall> Begin(const std::string& method, auto& request) const {
    request.set_tenant(tenant_);
    return std::make_unique<OutgoingCall>(route_, method, request.SerializeAsString());
  }

  template <typename Response>
  absl::StatusOr<Response> Next(OutgoingCall& call, Interrupt interrupt) const {
    grpc::ByteBuffer buffer;
    ASSIGN_OR_RETURN(const bool came, call.Read(buffer, interrupt));
    Response response;
    if (!came || !wire::Parse(buffer, response)) return Garbled();
    return response;
  }

  absl::StatusOr<Description> Hold(v1::HoldRequest& request, Interrupt interrupt) {
    request.set_heartbeat_ms(HeartbeatMs());
    hold_ = Begin("Hold", request);
    Description description;
    int heartbeats = 0;
    // A record has more than its manifest for each tensor, but not this much more.
    for (std::uint64_t bytes = 0; bytes <= 8 * kLimits.manifest_bytes;) {
      ASSIGN_OR_RETURN(const auto part, Next<v1::HoldResponse>(*hold_, interrupt));
      heartbeats += part.ByteSizeLong() == 0 ? 1 : 0;
      if (heartbeats == kMostHeartbeats) return Stuck();
      bytes += part.record().size() + (sizeof(std::string) * part.devices_size());
      description.record += part.record();
      description.devices.insert(description.devices.end(), part.devices().begin(),
                                 part.devices().end());
      if (!part.held()) continue;
      if (Checksum(AsBytes(description.record)) != part.record_checksum()) break;
      description.digest = part.digest();
      return description;
    }
    return Garbled();
  }

  const OutgoingCall::Route route_;
  const std::string tenant_;
  std::unique_ptr<OutgoingCall> hold_;
};

class GrpcPeerDialer final : public PeerDialer {
 public:
  explicit GrpcPeerDialer(const Authenticator& authenticator) : authenticator_(authenticator) {}

  absl::StatusOr<std::unique_ptr<PeerLink>> Dial(const PeerAddress& peer, const std::string& tenant,
                                                 std::chrono::milliseconds timeout) override {
    OutgoingCall::Route route{.peer = peer.address.ToString(), .timeout = timeout};
    if (const auto own = authenticator_.FindTenant(tenant); own && !own->peer_token_file.empty()) {
      ASSIGN_OR_RETURN(route.token, ReadToken(own->peer_token_file));
    }
    grpc::ChannelArguments arguments;
    for (const auto& [name, value] : wire::TransportArguments()) arguments.SetInt(name, value);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // A connection for each channel.
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    arguments.SetMaxReceiveMessageSize(kLargestPeerMessage);
    if (peer.server_name != peer.address.host())
      arguments.SetSslTargetNameOverride(peer.server_name);
    ASSIGN_OR_RETURN(const auto credentials, CredentialsFor(peer.address));
    route.channel = grpc::CreateCustomChannel("dns:///" + route.peer, credentials, arguments);
    return std::make_unique<GrpcPeerLink>(std::move(route), tenant);
  }

 private:
  absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsFor(
      const Address& address) const {
    const AuthOptions& options = authenticator_.options();
    const auto own = authenticator_.certificates().Get();
    if (!own && options.peer_ca.empty()) {
      if (options.insecure || address.is_loopback()) return grpc::InsecureChannelCredentials();
      return Error(
          Reason::kPermissionDenied,
          "without TLS others could read and replace what comes from {}; start the daemon with "
          "--peer-ca or --tls-cert, or with --insecure to accept that",
          address.ToString());
    }
    grpc::SslCredentialsOptions tls;
    if (own)
      tls = {.pem_root_certs = own->client_ca,
             .pem_private_key = own->key,
             .pem_cert_chain = own->chain};
    if (!options.peer_ca.empty()) {
      ASSIGN_OR_RETURN(tls.pem_root_certs, ReadSmallFile("--peer-ca", options.peer_ca));
    }
    return grpc::SslCredentials(tls);
  }

  const Authenticator& authenticator_;
};

}  // namespace

std::unique_ptr<PeerDialer> MakePeerDialer(const Authenticator& authenticator) {
  return std::make_unique<GrpcPeerDialer>(authenticator);
}

}  // namespace gpumemd::server
