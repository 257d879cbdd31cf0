#include "gpumemd/client.h"

#include "client/core/mapping.h"
#include "client/core/transfer.h"
#include "client/cpp/objects/batch_runner.h"
#include "client/cpp/objects/exporter.h"
#include "client/cpp/objects/reference.h"
#include "client/cpp/objects/requests.h"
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
  if (auto cause = core::WhyNoLocalTransfers(connection_->session())) {
    return {kGrpc, *std::move(cause)};
  }
  return {kSharedMemory, "the daemon is local and lends pinned memory"};
}

absl::StatusOr<std::vector<DeviceInfo>> Client::ListDevices() const {
  ASSIGN_OR_RETURN(const auto response, internal::CallRecovering<v1::ListDevicesResponse>(
                                            connection_, v1::ListDevicesRequest()));
  std::vector<DeviceInfo> devices;
  for (const v1::Device& device : response.devices()) devices.push_back(wire::FromProto(device));
  return devices;
}

absl::StatusOr<Usage> Client::GetUsage() const {
  ASSIGN_OR_RETURN(const auto response, internal::CallRecovering<v1::GetUsageResponse>(
                                            connection_, v1::GetUsageRequest()));
  return wire::FromProto(response);
}

absl::StatusOr<std::vector<LeaseInfo>> Client::ListLeases() const {
  std::vector<LeaseInfo> leases;
  v1::ListLeasesRequest request;
  do {
    ASSIGN_OR_RETURN(const auto page,
                     internal::CallRecovering<v1::ListLeasesResponse>(connection_, request));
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
  const v1::AllocateRequest request = internal::AllocateRequest(size, options);
  auto response = internal::CallRecovering<v1::AllocateResponse>(connection_, request);
  if (options.pinned && ReasonOf(response.status()) == Reason::kOutOfMemory &&
      connection_->ReleaseStaging().value_or(false)) {
    response = internal::CallRecovering<v1::AllocateResponse>(connection_, request);
  }
  RETURN_IF_ERROR(response);
  return AdoptBuffer(connection_, response->buffer());
}

absl::StatusOr<Buffer> Client::Upload(std::span<const std::byte> data,
                                      const AllocateOptions& options,
                                      const Progress& progress) const {
  if (data.size() > core::kInlineBytes || options.pinned) {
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
  ASSIGN_OR_RETURN(const auto response,
                   internal::CallRecovering<v1::RetainResponse>(
                       connection_, internal::RetainRequest(std::string(handle), options)));
  return AdoptBuffer(connection_, response.buffer());
}

absl::StatusOr<std::vector<Mapping>> Client::Map(std::span<const Buffer> buffers,
                                                 const MapOptions& options) const {
  std::vector<core::TensorRef> tensors;
  for (const Buffer& buffer : buffers) {
    RETURN_IF_ERROR(internal::CheckUsable(buffer));
    tensors.push_back({{}, buffer.handle().c_str(), Tensor::Bytes(buffer).layout});
  }
  ASSIGN_OR_RETURN(const auto shared,
                   core::Mapping::Create(connection_->session(), tensors, options.writable,
                                         internal::ExporterFor(*connection_)));
  std::vector<Mapping> mappings;
  for (const Buffer& buffer : buffers) {
    const core::Mapping::Location location = shared->Locate(mappings.size());
    mappings.push_back(
        internal::PrivateAccess::Make<Mapping>(shared, MutableBytes(location.data, buffer.size()),
                                               options.writable, location.cuda_device));
    if (buffer.pinned() && options.writable) {
      connection_->pinned().Add(mappings.back(), internal::PrivateAccess::ReferenceOf(buffer));
    }
  }
  return mappings;
}

absl::Status Client::Close() const { return connection_->Close(); }

}  // namespace gpumemd
