#include "client/core/mapping.h"

#include <unistd.h>

#include <algorithm>
#include <unordered_map>

#include "client/core/export_ticket.h"
#include "client/core/gpu.h"

namespace gpumemd::core {
namespace {

// Keeps Export's messages well below gRPC's limit.
constexpr std::size_t kHandlesPerExport = 16384;

}  // namespace

// A ticket, and where its blocks go.
struct Mapping::Import {
  static StatusOr<Import> Request(Session& session, const ExportRequest& request,
                                  const Exporter& exporter) {
    Import made;
    ASSIGN_OR_RETURN(made.ticket, ExportTicket::Request(session, request, exporter));
    made.targets.resize(made.ticket->response().blocks.size());
    return made;
  }

  Status Redeem(bool writable, const StopCheck& check_stop) const {
    return ticket->Redeem(check_stop, [&](std::size_t block, int descriptor) {
      for (Reservation* target : targets[block]) {
        RETURN_IF_ERROR(target->Import(descriptor, writable));
      }
      return OkStatus();
    });
  }

  std::unique_ptr<ExportTicket> ticket;
  // For each block, the addresses that are to show it.
  std::vector<std::vector<Reservation*>> targets;
};

StatusOr<std::shared_ptr<Mapping>> Mapping::Create(Session& session,
                                                   std::span<const TensorRef> tensors,
                                                   bool writable, const Exporter& exporter,
                                                   const StopCheck& check_stop) {
  std::vector<const char*> handles;
  std::unordered_map<std::string_view, std::size_t> index_of;
  for (const TensorRef& tensor : tensors) {
    if (tensor.handle != nullptr && index_of.emplace(tensor.handle, handles.size()).second) {
      handles.push_back(tensor.handle);
    }
  }

  std::shared_ptr<Mapping> mapping(new Mapping, [](Mapping* doomed) {
    // If Unmap fails, the mapping is leaked on purpose: either this is a forked child, where CUDA
    // does not work, or a kernel may still be using the memory.
    if (doomed->Unmap().ok()) delete doomed;
  });
  Imports imports;
  for (std::span rest(handles); !rest.empty();) {
    const std::span some = rest.first(std::min(rest.size(), kHandlesPerExport));
    rest = rest.subspan(some.size());
    ASSIGN_OR_RETURN(imports.emplace_back(),
                     Import::Request(session, {{some.begin(), some.end()}, writable}, exporter));
  }

  // Only the blocks that hold elements get addresses.
  std::unordered_map<const ExportedBlock*, std::size_t> numbers;
  mapping->tensors_.reserve(tensors.size());
  for (const auto& [name, handle, layout] : tensors) {
    PlacedTensor& placed = mapping->tensors_.emplace_back(PlacedTensor{name, layout});
    if (layout.size_bytes() == 0) continue;
    const std::size_t index = index_of.at(handle);
    auto& [ticket, targets] = imports[index / kHandlesPerExport];
    const ExportedRange& range = ticket->response().ranges[index % kHandlesPerExport];
    if (layout.end_byte() > range.size_bytes) {
      return Error(Reason::kOutOfRange, "tensor {} ends at byte {} of a buffer of {}", Quote(name),
                   layout.end_byte(), range.size_bytes);
    }
    const ExportedBlock& block = ticket->response().blocks[range.block];
    const auto [number, is_new] = numbers.emplace(&block, numbers.size());
    if (is_new) {
      ASSIGN_OR_RETURN(auto reservation, Reservation::For(block));
      targets[range.block] = {reservation.get()};
      mapping->reservations_.push_back(std::move(reservation));
      mapping->blocks_.push_back(block);
    }
    placed.block = number->second;
    placed.begin = range.offset_bytes + layout.begin_byte();
  }
  RETURN_IF_ERROR(mapping->Replace(std::move(imports), writable, check_stop));
  return mapping;
}

Mapping::Mapping() : process_(::getpid()) {}

Mapping::~Mapping() = default;

Mapping::Location Mapping::Locate(std::size_t index) const {
  const auto& [name, layout, block, begin] = tensors_.at(index);
  if (!block) return {};
  const Reservation& reservation = *reservations_[*block];
  return {reservation.data() + begin + (layout.offset_bytes() - layout.begin_byte()),
          blocks_[*block].device.c_str(), reservation.cuda_device()};
}

Status Mapping::Unmap() {
  RETURN_IF_ERROR(ExpectOwnProcess());
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(WaitUntilUnused());
  Clear();
  return OkStatus();
}

Status Mapping::Remap(Session& session, std::span<const TensorRef> tensors,
                      const Exporter& exporter, const StopCheck& check_stop) {
  RETURN_IF_ERROR(ExpectOwnProcess());
  ASSIGN_OR_RETURN(const std::vector<Piece> pieces, CutIntoPieces(tensors, tensors_, blocks_));
  Imports imports;
  for (std::span rest(pieces); !rest.empty();) {
    // The pieces of one block go together.
    std::size_t count = std::min(rest.size(), kHandlesPerExport);
    while (count < rest.size() && rest[count].place.block == rest[count - 1].place.block) ++count;
    ExportRequest request;
    for (const Piece& piece : rest.first(count)) {
      request.handles.push_back(piece.handle);
      request.wanted_places.push_back(piece.place);
    }
    ASSIGN_OR_RETURN(imports.emplace_back(), Import::Request(session, request, exporter));
    auto& [ticket, targets] = imports.back();
    const std::vector<ExportedRange>& ranges = ticket->response().ranges;
    // Devices are checked first, as a tensor on the wrong device also shifts its neighbours, and
    // the error should name the cause.
    for (std::size_t i = 0; i < count; ++i) {
      RETURN_IF_ERROR(ExpectOnDevice(rest[i], blocks_[rest[i].place.block],
                                     ticket->response().blocks.at(ranges[i].block)));
    }
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t wanted = rest[i].place.block;
      const bool is_first = i == 0 || rest[i - 1].place.block != wanted;
      RETURN_IF_ERROR(ExpectInPlace(rest[i], blocks_[wanted],
                                    ticket->response().blocks.at(ranges[i].block),
                                    ranges[i].offset_bytes,
                                    /*apart=*/!is_first && ranges[i].block != ranges[i - 1].block));
      if (is_first) targets[ranges[i].block].push_back(reservations_[wanted].get());
    }
    rest = rest.subspan(count);
  }
  return Replace(std::move(imports), /*writable=*/false, check_stop);
}

Status Mapping::ExpectOwnProcess() const {
  if (process_ == ::getpid()) return OkStatus();
  return Error(Reason::kForked, "this mapping belongs to process {}", process_);
}

Status Mapping::Replace(Imports imports, bool writable, const StopCheck& check_stop) {
  const std::lock_guard lock(mutex_);
  Status status = RedeemAndInstall(imports, writable, check_stop);
  if (!status.ok()) std::ranges::for_each(reservations_, &Reservation::Discard);
  return status;
}

Status Mapping::RedeemAndInstall(Imports& imports, bool writable, const StopCheck& check_stop) {
  for (const Import& each : imports) RETURN_IF_ERROR(each.Redeem(writable, check_stop));
  RETURN_IF_ERROR(WaitUntilUnused());
  Status status;
  for (const Import& each : imports) {
    for (const std::vector<Reservation*>& targets : each.targets) {
      for (Reservation* target : targets) status.Update(target->Install());
    }
  }
  imports_.swap(imports);  // The caller releases the old tickets, after it has unlocked.
  mapped_ = true;
  if (!status.ok()) Clear();
  return status;
}

Status Mapping::WaitUntilUnused() const {
  if (!mapped_ || std::ranges::all_of(blocks_, &ExportedBlock::on_host)) return OkStatus();
  // A context that has failed runs no more kernels, and its owner will hear of the failure.
  const Status status = WaitForKernels();
  return status.reason() == Reason::kDeviceLost ? OkStatus() : status;
}

void Mapping::Clear() {
  mapped_ = false;
  std::ranges::for_each(reservations_, &Reservation::Unmap);
  imports_.clear();
}

}  // namespace gpumemd::core
