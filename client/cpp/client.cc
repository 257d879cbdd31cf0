#include "gpumemd/client.h"

#include "client/cpp/batch_runner.h"
#include "client/cpp/local/transfer.h"
#include "client/cpp/reference.h"
#include "client/cpp/requests.h"
#include "common/wire/messages.h"

namespace gpumemd {

absl::StatusOr<Client> Client::Connect(std::string_view address, const ClientOptions& options) {
  ASSIGN_OR_RETURN(auto connection, internal::Connection::Open(address, options));
  return Client(std::move(connection));
}

std::string Client::address() const { return connection_->address().ToString(); }

const DaemonInfo& Client::info() const { return connection_->info(); }

TransferPath Client::transfer_path() const {
  using enum TransferPath::Kind;
  if (const absl::Status usable = connection_->CheckUsable(); !usable.ok()) {
    return {kGrpc, MessageOf(usable)};
  }
  if (auto obstacle = ObstacleToLocalTransfers(*connection_)) return {kGrpc, *std::move(obstacle)};
  return {kSharedMemory, "the daemon is local and lends pinned memory"};
}

absl::StatusOr<std::vector<DeviceInfo>> Client::ListDevices() const {
  ASSIGN_OR_RETURN(const auto response,
                   connection_->Call<v1::ListDevicesResponse>(v1::ListDevicesRequest()));
  std::vector<DeviceInfo> devices;
  for (const v1::Device& device : response.devices()) devices.push_back(wire::FromProto(device));
  return devices;
}

absl::StatusOr<Usage> Client::GetUsage() const {
  ASSIGN_OR_RETURN(const auto response,
                   connection_->Call<v1::GetUsageResponse>(v1::GetUsageRequest()));
  return wire::FromProto(response);
}

absl::StatusOr<std::vector<LeaseInfo>> Client::ListLeases() const {
  std::vector<LeaseInfo> leases;
  v1::ListLeasesRequest request;
  do {
    ASSIGN_OR_RETURN(const auto page, connection_->Call<v1::ListLeasesResponse>(request));
    for (const v1::LeaseInfo& lease : page.leases()) leases.push_back(wire::FromProto(lease));
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return leases;
}

absl::Status Client::EndLease(std::uint64_t id) const {
  v1::EndLeaseRequest request;
  request.set_id(id);
  return connection_->Call<v1::EndLeaseResponse>(request).status();
}

absl::StatusOr<Buffer> Client::Allocate(std::uint64_t size, const AllocateOptions& options) const {
  RETURN_IF_ERROR(ExpectUtf8("the device", options.device));
  ASSIGN_OR_RETURN(const auto response, connection_->Call<v1::AllocateResponse>(
                                            internal::AllocateRequest(size, options)));
  return AdoptBuffer(connection_, response.buffer());
}

absl::StatusOr<Buffer> Client::Upload(std::span<const std::byte> data,
                                      const AllocateOptions& options,
                                      const Progress& progress) const {
  if (data.size() > internal::kInlineBytes) {
    ASSIGN_OR_RETURN(Buffer buffer, Allocate(data.size(), options));
    RETURN_IF_ERROR(buffer.Upload(data, {.progress = progress}));
    return buffer;
  }
  Batch batch;
  const Planned<Buffer> buffer = batch.Allocate(data.size(), options);
  batch.Upload(buffer, data);
  const BatchResult result = RunAsOneCall(connection_, batch);
  RETURN_IF_ERROR(result.status());
  if (progress) progress(data.size(), data.size());
  return result.Get(buffer);
}

absl::StatusOr<Buffer> Client::Retain(std::string_view handle, const ViewOptions& options) const {
  RETURN_IF_ERROR(ExpectUtf8("the handle", handle));
  ASSIGN_OR_RETURN(const auto response, connection_->Call<v1::RetainResponse>(
                                            internal::RetainRequest(std::string(handle), options)));
  return AdoptBuffer(connection_, response.buffer());
}

absl::StatusOr<std::vector<Mapping>> Client::Map(std::span<const Buffer> buffers,
                                                 const MapOptions& options) const {
  std::vector<std::string> handles;
  for (const Buffer& buffer : buffers) {
    RETURN_IF_ERROR(internal::CheckUsable(buffer));
    handles.push_back(buffer.handle());
  }
  ASSIGN_OR_RETURN(auto mappings, connection_->mapper().Map(handles, options.writable));
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].pinned() && options.writable) {
      connection_->mapper().AddPinned(mappings[i], internal::Access::ReferenceOf(buffers[i]));
    }
  }
  return mappings;
}

absl::Status Client::Close() const { return connection_->Close(); }

}  // namespace gpumemd
