#include "client/cpp/local/export.h"

#include "client/cpp/connection.h"
#include "client/cpp/local/gpu.h"

namespace gpumemd::internal {

std::shared_ptr<Export> Export::Adopt(std::shared_ptr<DescriptorClient> descriptors,
                                      v1::ExportResponse response, bool writable) {
  const auto destroy = [](Export* doomed) {
    // CUDA does not survive a fork.
    if (!doomed->descriptors_->inherited()) delete doomed;
  };
  return {new Export(std::move(descriptors), std::move(response), writable), destroy};
}

Export::~Export() {
  // A kernel that outlived its memory would ruin this process's context.
  for (const int device : cuda_devices_) FinishKernels(device).IgnoreError();
  for (const auto& place : places_) place->Unmap();
  descriptors_->Release(response_.ticket(), kBriefTimeout);
}

absl::StatusOr<Reservations> Export::Reserve() const {
  Reservations places;
  for (const v1::ExportedBlock& block : response_.blocks()) {
    ASSIGN_OR_RETURN(places.emplace_back(), Reservation::For(block));
  }
  return places;
}

absl::Status Export::Map(std::span<const std::shared_ptr<Reservation>> places) {
  places_.assign(places.begin(), places.end());
  for (const auto& place : places_) {
    if (const std::optional<int> device = place->cuda_device()) cuda_devices_.insert(*device);
  }
  return descriptors_->Map(response_, [this](std::size_t index, int file) {
    return places_[index]->Map(file, writable_);
  });
}

absl::Status Export::Hold() {
  return descriptors_->Map(response_, [](std::size_t, int) { return absl::OkStatus(); });
}

}  // namespace gpumemd::internal
