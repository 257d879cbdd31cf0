// The functions of gpumemd/core.h about sessions, calls, mappings and transfers.

#include <algorithm>

#include "client/core/c_api.h"
#include "client/core/gpu.h"
#include "client/core/local_call.h"
#include "client/core/mapping.h"
#include "client/core/transfer.h"
#include "client/core/vulkan_export.h"
#include "common/base/layout.h"
#include "gpumemd/core.h"

// NOLINTBEGIN(readability-identifier-naming): these have C's names.
struct gpumemd_session {
  std::shared_ptr<gpumemd::core::Session> session;
  std::string address;
  gpumemd::core::TlsSettings tls;
  gpumemd_endpoint endpoint;
};

struct gpumemd_vulkan_export {
  std::shared_ptr<const gpumemd::core::VulkanExport> memory;
};

struct gpumemd_mapping {
  std::shared_ptr<gpumemd::core::Mapping> mapping;
};

namespace gpumemd::core {
namespace {

std::optional<std::string> TextOf(const char* text) {
  return text != nullptr ? std::optional<std::string>(text) : std::nullopt;
}

std::optional<bool> FlagOf(int value) {
  return value >= 0 ? std::optional(value != 0) : std::nullopt;
}

void CopyMetadata(const std::string& text, char* value) {
  value[text.copy(value, GPUMEMD_METADATA_BYTES - 1)] = '\0';
}

StatusOr<std::vector<TensorRef>> TensorsOf(std::span<const gpumemd_tensor> tensors) {
  std::vector<TensorRef> refs;
  refs.reserve(tensors.size());
  for (const gpumemd_tensor& tensor : tensors) {
    const auto dtype = static_cast<Dtype>(std::clamp(tensor.dtype, 0, UINT8_MAX));
    ASSIGN_OR_RETURN(
        StridedLayout layout,
        LayoutBuilder::Make(dtype, {tensor.shape, tensor.shape + tensor.rank},
                            {tensor.strides, tensor.strides + tensor.rank}, tensor.offset_bytes));
    if (tensor.handle == nullptr && layout.size_bytes() > 0) {
      return Error(Reason::kInvalidArgument, "a tensor that is not empty has no handle");
    }
    refs.push_back({std::string(tensor.name, tensor.name_size), tensor.handle, std::move(layout)});
  }
  return refs;
}

Exporter ExporterOf(gpumemd_exporter exporter) {
  return [exporter](const ExportRequest& request) -> StatusOr<ExportResponse> {
    const auto& places = request.wanted_places;
    const gpumemd_export_request asked{request.handles.size(), request.handles.data(),
                                       places.empty() ? nullptr : places.data(), request.writable};
    gpumemd_export_response answer{};
    if (const std::unique_ptr<gpumemd_error> error{
            exporter.call(exporter.context, &asked, &answer)}) {
      return MakeError(ParseReason(error->reason), error->message);
    }
    ExportResponse response{.ticket = answer.ticket,
                            .lock_offset = answer.lock_offset,
                            .ranges = {answer.ranges, answer.ranges + answer.range_count}};
    for (const gpumemd_exported_block& block : std::span(answer.blocks, answer.block_count)) {
      response.blocks.push_back({block.device, block.device_uuid, block.size_bytes});
    }
    return response;
  };
}

StopCheck StopCheckOf(bool (*keep_waiting)(void*), void* context) {
  if (keep_waiting == nullptr) return {};
  return [keep_waiting, context] {
    return keep_waiting(context) ? OkStatus() : Error(Reason::kCancelled, "the call was stopped");
  };
}

Transfer TransferOf(const gpumemd_transfer& given) {
  Transfer transfer{.is_upload = given.is_upload,
                    .local = static_cast<std::byte*>(given.memory),
                    .handle = given.handle,
                    .offset = given.offset,
                    .size = given.size,
                    .stream = given.stream != nullptr ? given.stream : ""};
  if (given.pinned_handle != nullptr) {
    transfer.local = PinnedLocation{given.pinned_handle, given.pinned_offset};
  } else if (given.checkpoint != nullptr) {
    transfer.local = std::bind_front(&format::Checkpoint::Read, &given.checkpoint->checkpoint);
  }
  if (given.monitor != nullptr) {
    transfer.monitor = [&given](std::uint64_t done) {
      return given.monitor(given.context, done)
                 ? OkStatus()
                 : Error(Reason::kCancelled, "the transfer was stopped");
    };
  }
  return transfer;
}

}  // namespace

// With C linkage, the namespace is no part of their names.
extern "C" {

gpumemd_error* gpumemd_error_new(const char* reason, const char* message) {
  return new gpumemd_error{reason, message};
}
const char* gpumemd_error_reason(const gpumemd_error* error) { return error->reason.c_str(); }
const char* gpumemd_error_message(const gpumemd_error* error) { return error->message.c_str(); }
void gpumemd_error_free(gpumemd_error* error) { delete error; }

gpumemd_error* gpumemd_session_new(const gpumemd_session_options* options,
                                   gpumemd_session** session) {
  return Guarded([&]() -> Status {
    const CredentialOptions credentials{
        TextOf(options->token),       TextOf(options->token_file),     FlagOf(options->tls),
        TextOf(options->ca),          TextOf(options->cert),           TextOf(options->key),
        TextOf(options->server_name), FlagOf(options->plaintext_token)};
    ASSIGN_OR_RETURN(const auto core,
                     Session::Create(TextOf(options->address).value_or(""),
                                     {credentials, std::chrono::milliseconds(options->timeout_ms),
                                      options->shared_memory}));
    const Address& address = core->address();
    auto* made = *session =
        new gpumemd_session{core, address.ToString(), core->tls().value_or(TlsSettings())};
    made->endpoint = {
        made->address.c_str(),  address.path().c_str(),  address.host().c_str(),
        address.port(),         core->tls().has_value(), made->tls.ca.c_str(),
        made->tls.cert.c_str(), made->tls.key.c_str(),   made->tls.server_name.c_str()};
    return OkStatus();
  });
}

void gpumemd_session_free(gpumemd_session* session) { delete session; }

const gpumemd_endpoint* gpumemd_session_endpoint(const gpumemd_session* session) {
  return &session->endpoint;
}

void gpumemd_session_authorization(gpumemd_session* session, char* value) {
  CopyMetadata(session->session->Authorization(), value);
}

void gpumemd_session_set_lease(gpumemd_session* session, const char* token, bool may_map) {
  session->session->SetLease(token, may_map);
}

void gpumemd_session_close(gpumemd_session* session) { session->session->Close(); }

uint64_t gpumemd_session_begin_call(gpumemd_session* session, int64_t wait_ms, bool urgent,
                                    char* value) {
  const auto wait = std::min(std::chrono::milliseconds(wait_ms), kForever);
  const auto call = session->session->sequence().Begin(wait, urgent);
  CopyMetadata(call ? call->metadata : "", value);
  return call ? call->number : 0;
}

void gpumemd_session_end_call(gpumemd_session* session, uint64_t number) {
  session->session->sequence().End(number);
}

gpumemd_error* gpumemd_session_probe(gpumemd_session* session) {
  return Guarded([&] { return session->session->Probe(); });
}

void gpumemd_session_drop_inherited_sockets(const gpumemd_session* session) {
  session->session->DropInheritedSockets();
}

bool gpumemd_session_may_call(const gpumemd_session* session, const char* method) {
  return MayCallLocally(*session->session, method);
}

gpumemd_error* gpumemd_session_call(gpumemd_session* session, const gpumemd_call* call) {
  return Guarded([&]() -> Status {
    const LocalCall local{call->method,
                          {static_cast<const char*>(call->request), call->request_size},
                          call->sequence};
    const WaitLimits limits{std::chrono::milliseconds(call->timeout_ms),
                            StopCheckOf(call->keep_waiting, call->context)};
    std::string response;
    ASSIGN_OR_RETURN(const bool done, CallLocally(*session->session, local, limits, response));
    if (done) call->take(call->context, response.data(), response.size());
    return OkStatus();
  });
}

gpumemd_error* gpumemd_session_expect_local(gpumemd_session* session) {
  return Guarded([&] { return session->session->Descriptors().status(); });
}

gpumemd_error* gpumemd_mapping_new(gpumemd_session* session, const gpumemd_tensor* tensors,
                                   size_t count, bool writable, gpumemd_exporter exporter,
                                   gpumemd_mapping** mapping) {
  return Guarded([&]() -> Status {
    ASSIGN_OR_RETURN(const auto refs, TensorsOf({tensors, count}));
    ASSIGN_OR_RETURN(auto made,
                     Mapping::Create(*session->session, refs, writable, ExporterOf(exporter),
                                     StopCheckOf(exporter.keep_waiting, exporter.context)));
    *mapping = new gpumemd_mapping{std::move(made)};
    return OkStatus();
  });
}

void gpumemd_mapping_free(gpumemd_mapping* mapping) { delete mapping; }

gpumemd_location gpumemd_mapping_locate(const gpumemd_mapping* mapping, size_t index) {
  const Mapping::Location location = mapping->mapping->Locate(index);
  return {location.data, location.device, location.cuda_device.value_or(-1)};
}

bool gpumemd_mapping_is_mapped(const gpumemd_mapping* mapping) {
  return mapping->mapping->mapped();
}

gpumemd_error* gpumemd_mapping_unmap(gpumemd_mapping* mapping) {
  return Guarded([&] { return mapping->mapping->Unmap(); });
}

gpumemd_error* gpumemd_mapping_remap(gpumemd_mapping* mapping, gpumemd_session* session,
                                     const gpumemd_tensor* tensors, size_t count,
                                     gpumemd_exporter exporter) {
  return Guarded([&]() -> Status {
    ASSIGN_OR_RETURN(const auto refs, TensorsOf({tensors, count}));
    return mapping->mapping->Remap(*session->session, refs, ExporterOf(exporter),
                                   StopCheckOf(exporter.keep_waiting, exporter.context));
  });
}

gpumemd_error* gpumemd_vulkan_export_new(gpumemd_session* session, const char* handle,
                                         bool writable, gpumemd_exporter exporter,
                                         gpumemd_vulkan_export** made) {
  return Guarded([&]() -> Status {
    ASSIGN_OR_RETURN(auto memory,
                     VulkanExport::Create(*session->session, handle, writable, ExporterOf(exporter),
                                          StopCheckOf(exporter.keep_waiting, exporter.context)));
    *made = new gpumemd_vulkan_export{std::move(memory)};
    return OkStatus();
  });
}

void gpumemd_vulkan_export_free(gpumemd_vulkan_export* exported) { delete exported; }

const char* gpumemd_vulkan_export_device(const gpumemd_vulkan_export* exported) {
  return exported->memory->device().c_str();
}

bool gpumemd_vulkan_export_allocation(const gpumemd_vulkan_export* exported, size_t index,
                                      gpumemd_vulkan_allocation* allocation) {
  if (index >= exported->memory->allocations().size()) return false;
  const auto& [descriptor, size, offset, length] = exported->memory->allocations()[index];
  *allocation = {descriptor.get(), size, offset, length};
  return true;
}

gpumemd_error* gpumemd_session_transfer(gpumemd_session* session, const gpumemd_transfer* transfer,
                                        bool* done) {
  return Guarded([&]() -> Status {
    ASSIGN_OR_RETURN(*done, TransferLocally(*session->session, TransferOf(*transfer)));
    return OkStatus();
  });
}

gpumemd_error* gpumemd_session_expect_staging(gpumemd_session* session) {
  return Guarded([&] {
    const std::optional<std::string> cause = WhyNoLocalTransfers(*session->session);
    return cause ? MakeError(Reason::kUnsupported, *cause) : OkStatus();
  });
}

gpumemd_error* gpumemd_session_release_staging(gpumemd_session* session,
                                               bool (*keep_waiting)(void*), void* context,
                                               bool* released) {
  return Guarded([&]() -> Status {
    Session& core = *session->session;
    ASSIGN_OR_RETURN(*released, core.rings().ReleaseStaging(
                                    {core.timeout(), StopCheckOf(keep_waiting, context)}));
    return OkStatus();
  });
}

gpumemd_error* gpumemd_gpu_find(const char* device, const char* uuid, int* ordinal) {
  return Guarded([&]() -> Status {
    RETURN_IF_ERROR(ExpectMappable(device));
    ASSIGN_OR_RETURN(*ordinal, FindGpu(device, uuid));
    return OkStatus();
  });
}

bool gpumemd_gpu_in_use() { return HasMappedGpus(); }

gpumemd_error* gpumemd_gpu_wait() { return Guarded(WaitForKernels); }

gpumemd_error* gpumemd_gpu_copy(int ordinal, void* to, const void* from, size_t size) {
  return Guarded([&] { return CopyOnGpu(ordinal, to, from, size); });
}

}  // extern "C"
}  // namespace gpumemd::core
// NOLINTEND(readability-identifier-naming)
