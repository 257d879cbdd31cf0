#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "common/base/range.h"
#include "common/format/file.h"

namespace gpumemd::format {

// Ranges of files, laid end to end at 256-byte alignment and read as one. Its const methods are
// thread-safe.
class Image {
 public:
  static constexpr std::uint64_t kAlignment = 256;

  // Ranges of the image that are best read by one thread, in order.
  struct Stripe {
    // Null if the ranges may be read in any way.
    std::unique_ptr<FileReader> OpenReader() const {
      return file ? file->OpenReader(file_end) : nullptr;
    }

    std::vector<ByteRange> ranges;
    const File* file = nullptr;
    std::uint64_t file_end = 0;
  };

  // Gives a verifier the bytes that a range of the image is meant to have.
  using Feed = std::function<Status(ByteRange, Verifier&)>;

  // Returns where the range lies in the image. `swap_bytes` is as in Header. `file` must outlive
  // this object.
  std::uint64_t Append(const File& file, std::uint64_t file_offset, std::uint64_t size,
                       std::size_t swap_bytes);

  std::uint64_t size() const { return size_; }

  // Ranges that are neighbours in a file take one system call, a thousand at a time. With a
  // stripe's `reader`, the bytes must be the next of that stripe.
  Status Read(std::uint64_t offset, std::span<std::byte> out, FileReader* reader = nullptr) const;

  // Divides `wanted`, whose ranges are in order and aligned, into stripes of about `stripe_bytes`.
  // Those of files on servers follow the order of the files' bytes, so that each is one request.
  std::vector<Stripe> PlanStripes(std::span<const ByteRange> wanted,
                                  std::uint64_t stripe_bytes) const;

  // The files that have a part in the image.
  std::vector<const File*> files() const;
  // Checks a file against its checksum, if it has one. `feed` supplies the bytes that are in the
  // image, so only the others are read from the file again.
  Status Verify(const File& file, const Feed& feed) const;

 private:
  struct Run {
    const File* file;
    std::uint64_t file_offset;
    std::uint64_t begin;
    std::uint64_t end;
    std::size_t swap_bytes;
  };

  // The parts of runs that lie in `wanted`, by file and in the order of its bytes.
  std::vector<Run> InFileOrder(std::span<const ByteRange> wanted) const;

  std::vector<Run> runs_;  // In order; none is empty.
  std::uint64_t size_ = 0;
};

}  // namespace gpumemd::format
