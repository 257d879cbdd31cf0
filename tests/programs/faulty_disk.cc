// Preloaded into a daemon, makes one of its operations on the state folder go wrong.
//
// The test writes "KIND COUNT" to the file $FAULTY_DISK. The operation after the next COUNT then
// suffers that kind of fault, and the file is removed:
//
//   kill    the process is killed before it
//   fail    it fails, as on a full disk
//   short   a write takes only a part of its bytes; any other operation succeeds

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <string>

namespace {

enum class Fault : std::uint8_t { kNone, kFail, kShort };

bool IsInStateFolder(int file) {
  std::array<char, 4096> path{};
  const std::string link = "/proc/self/fd/" + std::to_string(file);
  return ::readlink(link.c_str(), path.data(), path.size() - 1) > 0 &&
         std::string_view(path.data()).find("/state/bundles") != std::string_view::npos;
}

Fault Step(int file) {
  static const char* const kOrders = std::getenv("FAULTY_DISK");  // NOLINT(concurrency-mt-unsafe)
  static std::mutex mutex;
  if (!IsInStateFolder(file)) return Fault::kNone;
  const std::lock_guard lock(mutex);
  std::string kind;
  int count = 0;
  if (!(std::ifstream(kOrders) >> kind >> count)) return Fault::kNone;
  if (count > 0) {
    std::ofstream(kOrders) << kind << ' ' << count - 1;
    return Fault::kNone;
  }
  ::unlink(kOrders);
  if (kind == "kill") std::ignore = std::raise(SIGKILL);
  errno = ENOSPC;
  return kind == "fail" ? Fault::kFail : Fault::kShort;
}

}  // namespace

#define REAL(name) reinterpret_cast<decltype(&(name))>(::dlsym(RTLD_NEXT, #name))

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved.
extern "C" {

ssize_t pwrite(int file, const void* data, size_t size, off_t offset) {
  const Fault fault = Step(file);
  if (fault == Fault::kFail) return -1;
  // Direct writes stay aligned.
  if (fault == Fault::kShort) size = size > 4096 ? 4096 : size % 4096 == 0 ? size : (size + 1) / 2;
  return REAL(pwrite)(file, data, size, offset);
}

ssize_t pread(int file, void* data, size_t size, off_t offset) {
  return Step(file) == Fault::kFail ? -1 : REAL(pread)(file, data, size, offset);
}

int fsync(int file) { return Step(file) == Fault::kFail ? -1 : REAL(fsync)(file); }

int openat(int folder, const char* name, int flags, ...) {
  va_list more;
  va_start(more, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(more, mode_t) : 0;
  va_end(more);
  return Step(folder) == Fault::kFail ? -1 : REAL(openat)(folder, name, flags, mode);
}

int renameat(int from_folder, const char* from, int to_folder, const char* to) noexcept {
  return Step(to_folder) == Fault::kFail ? -1 : REAL(renameat)(from_folder, from, to_folder, to);
}

int unlinkat(int folder, const char* name, int flags) noexcept {
  return Step(folder) == Fault::kFail ? -1 : REAL(unlinkat)(folder, name, flags);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
