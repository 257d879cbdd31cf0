#include "client/core/session.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "common/base/metadata.h"

namespace gpumemd::core {
namespace {

// Empty unless it is a connected socket.
std::string PeerNameOf(int descriptor) {
  sockaddr_storage name{};
  socklen_t size = sizeof name;
  if (::getpeername(descriptor, reinterpret_cast<sockaddr*>(&name), &size) != 0) return {};
  return {reinterpret_cast<const char*>(&name), size};
}

}  // namespace

StatusOr<std::shared_ptr<Session>> Session::Create(std::string_view address,
                                                   const SessionOptions& options) {
  ASSIGN_OR_RETURN(Address parsed,
                   Address::Parse(address.empty() ? DefaultConnectAddress() : address));
  ASSIGN_OR_RETURN(std::optional<TlsSettings> tls, TlsSettingsFor(parsed, options.credentials));
  ASSIGN_OR_RETURN(auto token, BearerToken::For(parsed, tls.has_value(), options.credentials));
  const auto destroy = [](Session* session) {
    // A forked child has none of the threads.
    if (!session->inherited()) delete session;
  };
  return std::shared_ptr<Session>(
      new Session(std::move(parsed), std::move(tls), std::move(token), options), destroy);
}

Session::Session(Address address, std::optional<TlsSettings> tls,
                 std::unique_ptr<BearerToken> token, const SessionOptions& options)
    : process_(::getpid()),
      address_(std::move(address)),
      tls_(std::move(tls)),
      token_(std::move(token)),
      timeout_(std::min(options.timeout, kForever)),
      shared_memory_(options.shared_memory) {}

std::string Session::Authorization() { return token_ ? "Bearer " + token_->Get() : ""; }

void Session::SetLease(std::string token, bool may_map) {
  {
    const std::lock_guard lock(mutex_);
    lease_ = std::move(token);
    may_map_ = may_map;
    descriptors_ = nullptr;
  }
  rings_.Reset();
}

void Session::Close() {
  closed_ = true;
  SetLease({}, /*may_map=*/false);
}

Status Session::CheckUsable() const {
  if (inherited()) {
    return Error(Reason::kForked,
                 "this client belongs to process {}, and gRPC does not survive a fork; start the "
                 "child with exec, connect there, and Retain the handles that it needs",
                 process_);
  }
  return closed_ ? Error(Reason::kLeaseEnded, "the client was closed") : OkStatus();
}

Status Session::Probe() {
  ASSIGN_OR_RETURN(const UniqueFd socket, ConnectUnix(address_.path(), SOCK_STREAM));
  const std::lock_guard lock(mutex_);
  if (peer_name_.empty()) peer_name_ = PeerNameOf(socket.get());
  return OkStatus();
}

void Session::DropInheritedSockets() const {
  if (peer_name_.empty()) return;
  const UniqueFd nothing(::open("/dev/null", O_RDONLY | O_CLOEXEC));
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const auto descriptor =
        static_cast<int>(ParseNumber(entry.path().filename().native()).value_or(0));
    // The descriptor is replaced and not closed, as gRPC still owns its number.
    if (PeerNameOf(descriptor) == peer_name_) ::dup3(nothing.get(), descriptor, O_CLOEXEC);
  }
}

StatusOr<std::shared_ptr<DescriptorClient>> Session::Descriptors() {
  RETURN_IF_ERROR(CheckUsable());
  if (!address_.is_unix()) {
    return Error(Reason::kNotLocal,
                 "mapping needs the daemon's local socket, and this client uses TCP ({}); connect "
                 "to unix:PATH on the daemon's host, or download",
                 address_.ToString());
  }
  const std::lock_guard lock(mutex_);
  if (descriptors_ && !descriptors_->broken()) return descriptors_;
  auto connected = DescriptorClient::Connect(address_.path(), timeout_);
  if (connected.ok()) return descriptors_ = *connected;
  // If the daemon is absent altogether, report that. If it is there, it may have just started, so
  // try once more.
  RETURN_IF_ERROR(ConnectUnix(address_.path(), SOCK_STREAM));
  ASSIGN_OR_RETURN(descriptors_, DescriptorClient::Connect(address_.path(), timeout_));
  return descriptors_;
}

std::optional<std::string> Session::WhyNoStaging() const {
  if (!shared_memory_) return "shared_memory is off";
  if (!address_.is_unix()) return "this client uses TCP";
  if (!may_map_) return "these credentials may not map memory";
  return std::nullopt;
}

std::string Session::LeaseMetadata() {
  const std::string lines = token_ ? Format("\n{}: {}", kAuthorizationKey, Authorization()) : "";
  const std::lock_guard lock(mutex_);
  return lines + Format("\n{}: {}", kLeaseKey, lease_);
}

}  // namespace gpumemd::core
