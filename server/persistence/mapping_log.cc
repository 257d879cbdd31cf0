#include "server/persistence/mapping_log.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "common/status.h"

namespace gpumemd::server {
namespace {

// One storage of one mapping. It never crosses a page, so a kill cannot leave half of it written.
struct LogEntry {
  std::uint64_t lock_offset;
  std::uint64_t lease;
  std::int64_t opened_unix_us;
  std::uint64_t block_name;
  std::uint64_t block_size;
  std::uint64_t offset;
  std::uint64_t size;
  std::uint64_t pinned;
  std::uint64_t staging;
  std::array<char, 184> device_uuid;
  std::array<char, 256> label;
};
static_assert(sizeof(LogEntry) == 512);

template <std::size_t kSize>
std::string TextIn(const std::array<char, kSize>& field) {
  return {field.data(), ::strnlen(field.data(), kSize)};
}

LogEntry EntryFor(const Export& mapping, const Storage& storage) {
  const LeaseInfo& holder = mapping.holder().identity();
  const Allocation& allocation = *storage.allocation();
  const auto opened = std::chrono::floor<std::chrono::microseconds>(holder.opened);
  LogEntry entry{.lock_offset = mapping.lock_offset(),
                 .lease = holder.id,
                 .opened_unix_us = opened.time_since_epoch().count(),
                 .block_name = allocation.block_name(),
                 .block_size = allocation.block().size(),
                 .offset = allocation.offset(),
                 .size = storage.size(),
                 .pinned = storage.pinned() ? 1U : 0U,
                 .staging = storage.staging() ? 1U : 0U};
  storage.device().info().uuid.copy(entry.device_uuid.data(), entry.device_uuid.size());
  holder.label.copy(entry.label.data(), entry.label.size());
  return entry;
}

}  // namespace

absl::StatusOr<std::shared_ptr<MappingLog>> MappingLog::Create() {
  UniqueFd entries(::memfd_create("gpumemd-mappings", MFD_CLOEXEC));
  UniqueFd locks(::memfd_create("gpumemd-locks", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!entries || !locks || ::fcntl(locks.get(), F_ADD_SEALS, F_SEAL_GROW | F_SEAL_SEAL) != 0 ||
      ::fchmod(locks.get(), S_IRUSR) != 0) {
    return SystemError("cannot create the log of mappings");
  }
  return std::shared_ptr<MappingLog>(new MappingLog(std::move(entries), std::move(locks)));
}

absl::StatusOr<std::shared_ptr<MappingLog>> MappingLog::Adopt(RecordDescriptors descriptors) {
  if (descriptors.size() != 2)
    return Error(Reason::kBadFile, "it has {} files, not 2", descriptors.size());
  return std::shared_ptr<MappingLog>(
      new MappingLog(std::move(descriptors[0]), std::move(descriptors[1])));
}

absl::StatusOr<RecordDescriptors> MappingLog::Pack() const {
  RecordDescriptors descriptors;
  for (const UniqueFd* file : {&entries_, &locks_}) {
    if (!descriptors.emplace_back(DuplicateFd(file->get()))) {
      return SystemError("cannot pack the log of mappings");
    }
  }
  return descriptors;
}

absl::StatusOr<UniqueFd> MappingLog::OpenLocks() const {
  const std::string path = fmt::format("/proc/self/fd/{}", locks_.get());
  UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return SystemError("cannot open the lock file");
  return file;
}

absl::StatusOr<std::shared_ptr<void>> MappingLog::Add(const Export& mapping) {
  using Slots = std::vector<std::uint64_t>;
  std::shared_ptr<Slots> slots(new Slots, [self = shared_from_this()](Slots* taken) {
    const std::lock_guard lock(self->mutex_);
    self->free_slots_.insert(self->free_slots_.end(), taken->begin(), taken->end());
    delete taken;
  });
  for (const auto& storage : mapping.storages()) {
    const LogEntry entry = EntryFor(mapping, *storage);
    if (entry.block_name == 0) continue;  // Only this daemon can reach it.
    const auto position = static_cast<off_t>(slots->emplace_back(TakeSlot()) * sizeof entry);
    if (::pwrite(entries_.get(), &entry, sizeof entry, position) != sizeof entry) {
      return SystemError("cannot log the mapping");
    }
  }
  return slots;
}

std::uint64_t MappingLog::TakeSlot() {
  const std::lock_guard lock(mutex_);
  if (free_slots_.empty()) return slots_++;
  const std::uint64_t slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

bool MappingLog::IsAlive(std::uint64_t lock_offset) const {
  struct flock lock{.l_type = F_WRLCK, .l_start = static_cast<off_t>(lock_offset), .l_len = 1};
  // If the query fails, the mapping is taken to be alive.
  return ::fcntl(locks_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

absl::StatusOr<std::map<std::uint64_t, MappingLog::Mapping>> MappingLog::Read() const {
  std::map<std::uint64_t, Mapping> mappings;
  LogEntry entry{};
  for (off_t position = 0;; position += sizeof entry) {
    const ssize_t size = ::pread(entries_.get(), &entry, sizeof entry, position);
    if (size == 0) return mappings;
    if (size != sizeof entry) return Error(Reason::kBadFile, "it is cut short");
    if (entry.size == 0 || !IsAlive(entry.lock_offset)) continue;

    Mapping& mapping = mappings[entry.lock_offset];
    mapping.holder = {.id = entry.lease, .label = TextIn(entry.label), .peer = "unix"};
    mapping.holder.opened += std::chrono::microseconds(entry.opened_unix_us);
    mapping.storages.push_back({.place = {TextIn(entry.device_uuid), entry.pinned != 0},
                                .block = {entry.block_name, entry.block_size},
                                .offset = entry.offset,
                                .size = entry.size,
                                .staging = entry.staging != 0});
  }
}

}  // namespace gpumemd::server
