#include "client/cpp/local/mapper.h"

#include <sys/mman.h>

#include "client/cpp/local/descriptor_client.h"
#include "client/cpp/local/gpu.h"
#include "client/cpp/reference.h"

namespace gpumemd::internal {
namespace {

// Keeps Export's messages well below gRPC's limit.
constexpr std::size_t kHandlesPerExport = 16384;

absl::StatusOr<MappedBlock> MapHostBlock(std::uint64_t size, int descriptor, bool writable) {
  void* data =
      ::mmap(nullptr, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) return SystemError("cannot map host memory");
  return MappedBlock{
      {static_cast<std::byte*>(data), [size](void* mapped) { ::munmap(mapped, size); }}};
}

// The blocks of one ticket.
struct MappedExport {
  MappedExport(std::shared_ptr<DescriptorClient> descriptors, std::string ticket)
      : descriptors(std::move(descriptors)), ticket(std::move(ticket)) {}
  MappedExport(const MappedExport&) = delete;
  MappedExport& operator=(const MappedExport&) = delete;
  ~MappedExport() {
    // A kernel that outlived its memory would ruin this process's context.
    for (const int device : cuda_devices) FinishKernels(device).IgnoreError();
    blocks.clear();
    descriptors->Release(ticket, kBriefTimeout);
  }

  absl::Status Add(const v1::ExportedBlock& block, int descriptor, bool writable) {
    ASSIGN_OR_RETURN(MappedBlock mapped,
                     block.device().starts_with("cpu")
                         ? MapHostBlock(block.size_bytes(), descriptor, writable)
                         : MapGpuBlock(block, descriptor, writable));
    if (mapped.cuda_device) cuda_devices.insert(*mapped.cuda_device);
    blocks.push_back(std::move(mapped));
    return absl::OkStatus();
  }

  std::shared_ptr<DescriptorClient> descriptors;
  std::string ticket;
  std::vector<MappedBlock> blocks;
  std::set<int> cuda_devices;
};

absl::StatusOr<std::shared_ptr<MappedExport>> Redeem(
    const std::shared_ptr<DescriptorClient>& descriptors, const v1::ExportResponse& response,
    bool writable) {
  const auto destroy = [](MappedExport* mapped) {
    // CUDA does not survive a fork.
    if (!mapped->descriptors->inherited()) delete mapped;
  };
  std::shared_ptr<MappedExport> mapped(new MappedExport(descriptors, response.ticket()), destroy);
  RETURN_IF_ERROR(descriptors->Map(
      response.ticket(), response.blocks_size(), [&](std::size_t index, int descriptor) {
        return mapped->Add(response.blocks(static_cast<int>(index)), descriptor, writable);
      }));
  return mapped;
}

}  // namespace

absl::StatusOr<std::shared_ptr<DescriptorClient>> Mapper::Descriptors() {
  RETURN_IF_ERROR(connection_.CheckUsable());
  const Address& address = connection_.address();
  if (!address.is_unix()) {
    return Error(
        Reason::kNotLocal,
        "mapping needs the daemon's local socket, and this client uses TCP ({}); connect to "
        "a unix: address",
        address.ToString());
  }
  const std::lock_guard lock(mutex_);
  if (!descriptors_ || descriptors_->broken()) {
    ASSIGN_OR_RETURN(descriptors_,
                     DescriptorClient::Connect(address.path(), connection_.options().timeout));
  }
  return descriptors_;
}

absl::StatusOr<std::vector<Mapping>> Mapper::Map(const std::vector<std::string>& handles,
                                                 bool writable) {
  ASSIGN_OR_RETURN(const auto descriptors, Descriptors());
  std::vector<Mapping> mappings;
  for (std::size_t first = 0; first < handles.size(); first += kHandlesPerExport) {
    v1::ExportRequest request;
    request.set_writable(writable);
    const auto some =
        std::span(handles).subspan(first, std::min(kHandlesPerExport, handles.size() - first));
    request.mutable_handles()->Add(some.begin(), some.end());
    ASSIGN_OR_RETURN(const auto response, connection_.Call<v1::ExportResponse>(request));
    ASSIGN_OR_RETURN(const auto mapped, Redeem(descriptors, response, writable));

    for (const v1::ExportedRange& range : response.ranges()) {
      const MappedBlock block =
          range.size_bytes() > 0 ? mapped->blocks.at(range.block()) : MappedBlock();
      const MutableBytes bytes(block.data.get() + range.offset_bytes(), range.size_bytes());
      mappings.push_back(Access::Make<Mapping>(mapped, bytes, writable, block.cuda_device));
    }
    const std::lock_guard lock(mutex_);
    cuda_devices_.insert(mapped->cuda_devices.begin(), mapped->cuda_devices.end());
  }
  return mappings;
}

absl::Status Mapper::FinishKernels() {
  RETURN_IF_ERROR(connection_.CheckUsable());
  std::unique_lock lock(mutex_);
  const std::set<int> devices = cuda_devices_;
  lock.unlock();
  for (const int device : devices) RETURN_IF_ERROR(internal::FinishKernels(device));
  return absl::OkStatus();
}

void Mapper::AddPinned(const Mapping& mapping, const std::shared_ptr<Reference>& buffer) {
  const std::lock_guard lock(mutex_);
  std::erase_if(pinned_, [](const auto& entry) { return entry.second.mapping.expired(); });
  pinned_[mapping.data()] = {mapping.size(), Access::OwnerOf(mapping), buffer};
}

std::optional<Mapper::Place> Mapper::FindPinned(Bytes bytes) {
  const std::lock_guard lock(mutex_);
  const auto next = pinned_.upper_bound(bytes.data());
  if (next == pinned_.begin()) return std::nullopt;
  const auto& [start, pinned] = *std::prev(next);
  const std::uint64_t offset =
      reinterpret_cast<std::uintptr_t>(bytes.data()) - reinterpret_cast<std::uintptr_t>(start);
  if (offset + bytes.size() > pinned.size || pinned.mapping.expired()) return std::nullopt;
  std::shared_ptr<Reference> buffer = pinned.buffer.lock();
  if (!buffer || !buffer->owned()) return std::nullopt;
  return Place{std::move(buffer), offset};
}

}  // namespace gpumemd::internal
