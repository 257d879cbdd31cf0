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

// What a file's times say about writes to it. The kernel does not stamp a write to a mapped page
// that is dirty already, and some file systems stamp none to mapped pages. From best to worst.
enum class Stamps : std::uint8_t {
  kReliable,  // Any write from now on changes them.
  kUnreliable,
  kOpenForWriting,  // Unreliable, and some process can write to the file now.
};

// Reads one file from front to back. Not thread-safe.
class FileReader {
 public:
  virtual ~FileReader() = default;

  // Fills all of `parts`, none of which is empty, from consecutive bytes. Uses up their values.
  // `offset` is not before the end of the last read.
  virtual Status Scatter(std::uint64_t offset, std::span<iovec> parts) = 0;
};

// Holds all of a file's bytes, in order, against the checksum that was published for it.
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

  // It differs once a stamped write has followed a read of this object.
  virtual std::string identity() const = 0;
  virtual Status ExpectUnchanged() const = 0;
  // Waits until another write would change the file's times. Reads do so by themselves.
  virtual void Settle() const {}
  // May wait for the disk. The process may get a SIGURG.
  virtual Stamps ExamineStamps() const = 0;

 private:
  const std::string path_;
};

using OpenFile = std::shared_ptr<const File>;

}  // namespace gpumemd::format
