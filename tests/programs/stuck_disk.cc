// Preloaded into a daemon, makes its large reads hang while the file $STUCK_WHILE exists.

#include <dlfcn.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstdlib>
#include <span>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved.
extern "C" ssize_t preadv(int file, const iovec* parts, int count, off_t offset) {
  static const char* const kMarker = std::getenv("STUCK_WHILE");  // NOLINT(concurrency-mt-unsafe)
  std::size_t size = 0;
  for (const iovec& part : std::span(parts, count)) size += part.iov_len;
  while (size >= 1 << 20 && ::access(kMarker, F_OK) == 0) ::usleep(1000);
  return reinterpret_cast<decltype(preadv)*>(::dlsym(RTLD_NEXT, "preadv"))(file, parts, count,
                                                                           offset);
}
