#pragma once

#include <sys/uio.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "common/base/bytes.h"
#include "common/format/header.h"

namespace gpumemd::format {

// `status` with a path before its message. A long path keeps its end.
Status AboutPath(std::string_view path, const Status& status);

Status ChangedWhileRead();

// Whether a file's timestamps show every write to it, from best to worst. The kernel does not
// update them for a write to a mapped page that is dirty already, and some file systems do so for
// no mapped page. A write that updates them is "stamped".
enum class Stamps : std::uint8_t {
  kReliable,  // Any write from now on changes them.
  kUnreliable,
  kOpenForWriting,  // Unreliable, and some process can write to the file now.
};

// Reads one file from front to back. Not thread-safe.
class FileReader {
 public:
  virtual ~FileReader() = default;

  // Fills all of `parts`, none of which is empty, from consecutive bytes, as preadv does. It may
  // modify the iovecs. `offset` must not be before the end of the previous read.
  virtual Status Scatter(std::uint64_t offset, std::span<iovec> parts) = 0;
};

// Checks all of a file's bytes, given in order, against the checksum that was published for it.
class Verifier {
 public:
  virtual ~Verifier() = default;

  virtual void Update(Bytes bytes) = 0;
  virtual Status Finish() = 0;
};

// An open file, on a disk or a server, that can tell whether it has changed. Its errors do not name
// it: About does. Thread-safe.
class File : public Source {
 public:
  // What is worth reading in one go.
  enum class Access : std::uint8_t {
    kRandom,
    kRanges,      // Each reader costs a request.
    kSequential,  // Each reader starts at the file's first byte.
  };

  explicit File(std::string path) : path_(std::move(path)) {}

  Status About(const Status& status) const { return AboutPath(path_, status); }

  virtual Access access() const = 0;
  // For reads that stay below `end`. It must not outlive this.
  virtual std::unique_ptr<FileReader> OpenReader(std::uint64_t end) const = 0;
  // Null if no checksum is known.
  virtual std::unique_ptr<Verifier> NewVerifier() const { return nullptr; }

  // Identifies the file and its version. A stamped write after a read of this object gives the file
  // another identity.
  virtual std::string identity() const = 0;
  virtual Status ExpectUnchanged() const = 0;
  // Waits until another write would change the file's times. Reads do so by themselves.
  virtual void Settle() const {}
  // Finds out how reliable the file's timestamps are. May wait for the disk, and the process may
  // get a SIGURG.
  virtual Stamps ExamineStamps() const = 0;

 private:
  const std::string path_;
};

using OpenFile = std::shared_ptr<const File>;

}  // namespace gpumemd::format
