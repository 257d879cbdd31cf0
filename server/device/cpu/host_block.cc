#include "server/device/cpu/host_block.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>

#include "common/status.h"
#include "server/sync/parallel.h"

namespace gpumemd::server {
namespace {

absl::Status AllocationError(std::string_view action) {
  const int error = errno;
  const absl::Status status = SystemError(action, error);
  return error == ENOMEM || error == ENOSPC ? MakeError(Reason::kOutOfMemory, MessageOf(status))
                                            : status;
}

// The kernel holds the process's address-space lock while it fills or empties page tables, and
// every thread that starts or allocates waits for it. So large blocks are handled in steps.
void AdviseInSteps(std::byte* data, std::uint64_t size, int advice) {
  constexpr std::uint64_t kStep = 8 * kMiB;
  for (std::uint64_t done = 0; done < size; done += kStep) {
    ::madvise(data + done, std::min(kStep, size - done), advice);
  }
}

constexpr std::uint64_t kHugePageBytes = kBlockBytes;
constexpr std::uint64_t kPieceBytes = 16 * kMiB;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, which the C library may not name yet.

bool Reserve(const UniqueFd& file, std::uint64_t offset, std::uint64_t size) {
  return TEMP_FAILURE_RETRY(
             ::fallocate(file.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(size))) == 0;
}

// The kernel locks the file for each page that it adds, so several threads are faster only with
// huge pages. Most hosts give shared memory those only by MADV_COLLAPSE, which needs one small page
// to exist in each.
bool TryHugePages(const UniqueFd& file, std::byte* data, std::uint64_t offset, std::uint64_t size) {
  for (std::uint64_t page = 0; page < size; page += kHugePageBytes) {
    if (!Reserve(file, offset + page, 1)) return false;
  }
  return ::madvise(data + offset, size, kCollapse) == 0;
}

// Maps the file at an address that is aligned for huge pages. Null after a failure.
std::byte* MapAligned(const UniqueFd& file, std::uint64_t size) {
  void* room = ::mmap(nullptr, size + kHugePageBytes, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<std::uintptr_t>(room);
  const std::uint64_t before = RoundUp(address, kHugePageBytes) - address;
  std::byte* data = static_cast<std::byte*>(room) + before;
  if (::mmap(data, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0) != data) {
    ::munmap(room, size + kHugePageBytes);
    return nullptr;
  }
  if (before > 0) ::munmap(room, before);
  ::munmap(data + size, kHugePageBytes - before);
  return data;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Block>> HostBlock::Create(std::uint64_t size,
                                                         HostMemoryLimiter& limiter,
                                                         const Filler& fill) {
  UniqueFd created(::memfd_create("gpumemd", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // The mode keeps another user from reopening a read-only descriptor for writing, through /proc.
  if (!created || ::ftruncate(created.get(), static_cast<off_t>(size)) != 0 ||
      ::fcntl(created.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0 ||
      ::fchmod(created.get(), S_IRUSR) != 0) {
    return AllocationError("creating host memory");
  }
  ASSIGN_OR_RETURN(auto block, Import(std::move(created), size));
  RETURN_IF_ERROR(static_cast<HostBlock&>(*block).Commit(limiter, fill));
  return block;
}

absl::Status HostBlock::Commit(HostMemoryLimiter& limiter, const Filler& fill) {
  std::atomic<bool> huge = size() >= 2 * kPieceBytes;
  const auto commit = [&](std::uint64_t offset, std::uint64_t size) {
    if (huge && !TryHugePages(file_, host_data(), offset, size)) huge = false;
    if (!Reserve(file_, offset, size)) return AllocationError("committing host memory");
    // Only saves page faults later, so a kernel that lacks it is no error.
    AdviseInSteps(host_data() + offset, size, MADV_POPULATE_WRITE);
    return fill ? fill(offset, {host_data() + offset, size}) : absl::OkStatus();
  };
  constexpr std::uint64_t kBytesPerThread = 128 * kMiB;
  if (size() < 2 * kBytesPerThread) return limiter.Commit(size(), commit);

  const auto threads = std::min<std::uint64_t>({size() / kBytesPerThread, AvailableCpus(), 16});
  const auto commit_step = [&](std::uint64_t offset, std::uint64_t size) {
    const auto commit_piece = [&](int, std::uint64_t piece, Interrupt) {
      const std::uint64_t done = piece * kPieceBytes;
      return commit(offset + done, std::min(kPieceBytes, size - done));
    };
    return InParallel(static_cast<int>(threads), RoundUp(size, kPieceBytes) / kPieceBytes,
                      commit_piece, Uninterrupted);
  };
  return limiter.Commit(size(), commit_step, threads);
}

absl::StatusOr<std::unique_ptr<Block>> HostBlock::Import(UniqueFd file, std::uint64_t size) {
  if (struct stat status{};
      ::fstat(file.get(), &status) != 0 || std::cmp_not_equal(status.st_size, size)) {
    return Error(Reason::kInvalidArgument, "the descriptor is not of {} bytes of host memory",
                 size);
  }
  std::byte* data = MapAligned(file, size);
  if (data == nullptr) return AllocationError("mapping host memory");
  return std::unique_ptr<Block>(new HostBlock(std::move(file), data, size));
}

absl::StatusOr<UniqueFd> HostBlock::Export(bool writable) const {
  const std::string path = fmt::format("/proc/self/fd/{}", file_.get());
  UniqueFd file =
      writable ? DuplicateFd(file_.get()) : UniqueFd(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return SystemError("exporting host memory");
  return file;
}

HostBlock::~HostBlock() {
  AdviseInSteps(host_data(), size(), MADV_DONTNEED);
  ::munmap(host_data(), size());
}

}  // namespace gpumemd::server
