#include "gpumemd/client.h"

#include "client/cpp/batch_runner.h"
#include "client/cpp/local/transfer.h"
#include "client/cpp/reference.h"
#include "client/cpp/requests.h"
#include "common/wire/messages.h"

namespace gpumemd {

using internal::Reference;

absl::StatusOr<Client> Client::Connect(std::string_view address, const ClientOptions& options) {
  ASSIGN_OR_RETURN(auto connection, internal::Connection::Open(address, options));
  return Client(std::move(connection));
}

absl::StatusOr<bool> Client::CheckHealth(std::string_view address, const ClientOptions& options) {
  return internal::CheckHealth(address, options);
}

std::string Client::address() const { return connection_->address().ToString(); }

const DaemonInfo& Client::info() const { return connection_->info(); }

TransferPath Client::transfer_path() const {
  const bool local = connection_->CheckUsable().ok() && CanTransferLocally(*connection_);
  return local ? TransferPath::kSharedMemory : TransferPath::kGrpc;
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
  RETURN_IF_ERROR(ExpectUtf8("the device", options.device));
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

absl::StatusOr<Stream> Client::CreateStream(std::string_view device) const {
  RETURN_IF_ERROR(ExpectUtf8("the device", device));
  v1::CreateStreamRequest request;
  request.set_device(std::string(device));
  ASSIGN_OR_RETURN(const auto response, connection_->Call<v1::CreateStreamResponse>(request));
  return internal::Access::Make<Stream>(
      std::make_shared<Reference>(connection_, Reference::Kind::kStream,
                                  BufferInfo{response.stream()}),
      response.device());
}

absl::StatusOr<Event> Client::RecordEvent() const {
  ASSIGN_OR_RETURN(const auto response, connection_->Call<v1::RecordEventResponse>(
                                            internal::RecordEventRequest(nullptr)));
  return AdoptEvent(connection_, response.event());
}

absl::Status Client::WaitEvent(const Event& event) const {
  return connection_->Call<v1::WaitEventResponse>(internal::WaitEventRequest(event.id(), nullptr))
      .status();
}

Event Client::BorrowEvent(std::string_view id) const {
  return AdoptEvent(connection_, std::string(id), Reference::Kind::kBorrowed);
}

absl::Status Client::Synchronize() const {
  RETURN_IF_ERROR(connection_->mapper().FinishKernels());
  return connection_->Call<v1::SynchronizeResponse>(internal::SynchronizeRequest(nullptr)).status();
}

absl::Status Client::Close() const { return connection_->Close(); }

}  // namespace gpumemd
