// The client's calls about which bundles are resident, and others on a name that may take long.

#include "client/cpp/objects/reference.h"
#include "common/wire/messages.h"
#include "gpumemd/v1/tier.pb.h"

namespace gpumemd {
namespace {

// All of them are safe to repeat after a restart.
template <typename Response>
absl::StatusOr<Response> CallWithoutDeadline(
    const std::shared_ptr<internal::Connection>& connection,
    const google::protobuf::Message& request) {
  return Recovering(connection, [&] {
    return connection->Call<Response>(request, {.extra_timeout = std::nullopt});
  });
}

template <typename Response, typename Request>
absl::StatusOr<BundleInfo> CallOnName(const std::shared_ptr<internal::Connection>& connection,
                                      std::string_view name, Request request) {
  RETURN_IF_ERROR(ExpectUtf8("the name", name));
  request.set_name(std::string(name));
  ASSIGN_OR_RETURN(const auto response, CallWithoutDeadline<Response>(connection, request));
  return wire::FromProto(response.bundle());
}

}  // namespace

absl::StatusOr<std::string> Client::Digest(std::string_view name) const {
  RETURN_IF_ERROR(ExpectUtf8("the name", name));
  v1::GetDigestRequest request;
  request.set_name(std::string(name));
  ASSIGN_OR_RETURN(const auto response,
                   CallWithoutDeadline<v1::GetDigestResponse>(connection_, request));
  return response.digest();
}

absl::StatusOr<BundleInfo> Client::Lock(std::string_view name) const {
  return CallOnName<v1::LockResponse>(connection_, name, v1::LockRequest());
}

absl::StatusOr<BundleInfo> Client::Unlock(std::string_view name) const {
  return CallOnName<v1::UnlockResponse>(connection_, name, v1::UnlockRequest());
}

absl::StatusOr<BundleInfo> Client::Demote(std::string_view name,
                                          const DemoteOptions& options) const {
  v1::DemoteRequest request;
  request.set_to_disk(options.to_disk);
  if (options.expected_version) request.set_expected_version(*options.expected_version);
  return CallOnName<v1::DemoteResponse>(connection_, name, std::move(request));
}

absl::StatusOr<std::uint64_t> Client::MakeRoom(std::uint64_t size,
                                               const MakeRoomOptions& options) const {
  RETURN_IF_ERROR(ExpectUtf8("the device", options.device));
  v1::MakeRoomRequest request;
  request.set_device(options.device);
  request.set_size_bytes(size);
  request.set_partial(options.partial);
  ASSIGN_OR_RETURN(const auto response,
                   CallWithoutDeadline<v1::MakeRoomResponse>(connection_, request));
  return response.free_bytes();
}

}  // namespace gpumemd
