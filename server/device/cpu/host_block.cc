#include "server/device/cpu/host_block.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

#include "common/status.h"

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

}  // namespace

absl::StatusOr<std::unique_ptr<Block>> HostBlock::Create(std::uint64_t size,
                                                         HostMemoryLimiter& limiter) {
  UniqueFd file(::memfd_create("gpumemd", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file) return AllocationError("creating host memory");
  RETURN_IF_ERROR(limiter.Commit(size, [&file](std::uint64_t offset, std::uint64_t length) {
    const int result = TEMP_FAILURE_RETRY(
        ::fallocate(file.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(length)));
    return result == 0 ? absl::OkStatus() : AllocationError("committing host memory");
  }));
  // The mode keeps another user from reopening a read-only descriptor for writing, through /proc.
  if (::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0 ||
      ::fchmod(file.get(), S_IRUSR) != 0) {
    return AllocationError("sealing host memory");
  }
  ASSIGN_OR_RETURN(auto block, Import(std::move(file), size));
  // Only saves page faults later, so a kernel that lacks it is no error.
  AdviseInSteps(block->data(), size, MADV_POPULATE_WRITE);
  return block;
}

absl::StatusOr<std::unique_ptr<Block>> HostBlock::Import(UniqueFd file, std::uint64_t size) {
  if (struct stat status{};
      ::fstat(file.get(), &status) != 0 || std::cmp_not_equal(status.st_size, size)) {
    return Error(Reason::kInvalidArgument, "the descriptor is not of {} bytes of host memory",
                 size);
  }
  void* data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) return AllocationError("mapping host memory");
  return std::unique_ptr<Block>(
      new HostBlock(std::move(file), static_cast<std::byte*>(data), size));
}

absl::StatusOr<UniqueFd> HostBlock::Export(bool writable) const {
  const std::string path = fmt::format("/proc/self/fd/{}", file_.get());
  UniqueFd file(writable ? ::fcntl(file_.get(), F_DUPFD_CLOEXEC, 0)
                         : ::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return SystemError("exporting host memory");
  return file;
}

HostBlock::~HostBlock() {
  AdviseInSteps(data_, size_, MADV_DONTNEED);
  ::munmap(data_, size_);
}

}  // namespace gpumemd::server
