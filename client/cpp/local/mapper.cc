#include "client/cpp/local/mapper.h"

#include "client/cpp/local/export.h"
#include "client/cpp/local/gpu.h"
#include "client/cpp/reference.h"

namespace gpumemd::internal {
namespace {

// Keeps Export's messages well below gRPC's limit.
constexpr std::size_t kHandlesPerExport = 16384;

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
  const Lease& lease = connection_.lease();
  if (descriptors_lease_ != &lease || descriptors_->broken()) {
    ASSIGN_OR_RETURN(descriptors_,
                     DescriptorClient::Connect(address.path(), connection_.options().timeout));
    descriptors_lease_ = &lease;
  }
  return descriptors_;
}

absl::StatusOr<std::vector<std::shared_ptr<Export>>> Mapper::Ask(
    const std::vector<std::string>& handles, bool writable,
    const std::map<std::size_t, std::uint64_t>& wanted_offsets) {
  const auto descriptors = Descriptors();
  if (!descriptors.ok()) {
    // If the daemon is not there at all, that is the cause to name.
    RETURN_IF_ERROR(connection_.Call<v1::BatchResponse>(v1::BatchRequest()));
    return descriptors.status();
  }
  std::vector<std::shared_ptr<Export>> exports;
  for (std::size_t first = 0; first < handles.size(); first += kHandlesPerExport) {
    v1::ExportRequest request;
    request.set_writable(writable);
    const auto some =
        std::span(handles).subspan(first, std::min(kHandlesPerExport, handles.size() - first));
    request.mutable_handles()->Add(some.begin(), some.end());
    for (auto wanted = wanted_offsets.lower_bound(first);
         wanted != wanted_offsets.end() && wanted->first < first + some.size(); ++wanted) {
      (*request.mutable_wanted_offsets())[wanted->first - first] = wanted->second;
    }
    ASSIGN_OR_RETURN(auto response, connection_.Call<v1::ExportResponse>(request));
    exports.push_back(Export::Adopt(*descriptors, std::move(response), writable));
  }
  return exports;
}

absl::Status Mapper::Redeem(Export& offered, std::span<const std::shared_ptr<Reservation>> places) {
  RETURN_IF_ERROR(offered.Map(places));
  const std::lock_guard lock(mutex_);
  cuda_devices_.insert(offered.cuda_devices().begin(), offered.cuda_devices().end());
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Mapping>> Mapper::Map(const std::vector<std::string>& handles,
                                                 bool writable) {
  ASSIGN_OR_RETURN(const auto exports, Ask(handles, writable));
  std::vector<Mapping> mappings;
  for (const std::shared_ptr<Export>& part : exports) {
    ASSIGN_OR_RETURN(const Reservations places, part->Reserve());
    RETURN_IF_ERROR(Redeem(*part, places));
    for (const v1::ExportedRange& range : part->response().ranges()) {
      MutableBytes bytes;
      std::optional<int> cuda_device;
      if (range.size_bytes() > 0) {
        const Reservation& place = *places.at(range.block());
        bytes = {place.data() + range.offset_bytes(), range.size_bytes()};
        cuda_device = place.cuda_device();
      }
      mappings.push_back(Access::Make<Mapping>(part, bytes, writable, cuda_device));
    }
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
  if (!buffer || !buffer->owned() || !buffer->current()) return std::nullopt;
  return Place{std::move(buffer), offset};
}

}  // namespace gpumemd::internal
