#include "common/format/image.h"

#include <algorithm>
#include <cstring>

#include "common/base/bytes.h"
#include "common/base/range.h"
#include "common/base/status.h"

namespace gpumemd::format {
namespace {

// Joins reads that continue each other in a file.
class ReadBatch {
 public:
  Status Add(const File& file, std::uint64_t offset, std::span<std::byte> out) {
    if (&file != file_ || offset != end_) {
      RETURN_IF_ERROR(Flush());
      file_ = &file;
      begin_ = offset;
    }
    parts_.push_back({out.data(), out.size()});
    end_ = offset + out.size();
    return OkStatus();
  }

  Status Flush() {
    if (parts_.empty()) return OkStatus();
    const Status status = file_->Scatter(begin_, parts_);
    parts_.clear();
    begin_ = end_;
    return file_->About(status);
  }

 private:
  const File* file_ = nullptr;
  std::uint64_t begin_ = 0;
  std::uint64_t end_ = 0;
  std::vector<iovec> parts_;
};

template <typename Word>
void SwapEach(std::span<std::byte> bytes, Word swap(Word)) {
  for (std::size_t i = 0; i < bytes.size(); i += sizeof(Word)) {
    Word word;
    std::memcpy(&word, &bytes[i], sizeof word);
    word = swap(word);
    std::memcpy(&bytes[i], &word, sizeof word);
  }
}

// `offset` is that of a word.
Status ReadSwapped(const File& file, std::uint64_t offset, std::size_t word_bytes,
                   std::span<std::byte> out) {
  const std::span words = out.first(out.size() / word_bytes * word_bytes);
  iovec part{words.data(), words.size()};
  if (!words.empty()) RETURN_IF_ERROR(file.Scatter(offset, {&part, 1}));
  if (word_bytes == 2) SwapEach(words, +[](std::uint16_t w) { return __builtin_bswap16(w); });
  if (word_bytes == 4) SwapEach(words, +[](std::uint32_t w) { return __builtin_bswap32(w); });
  if (word_bytes == 8) SwapEach(words, +[](std::uint64_t w) { return __builtin_bswap64(w); });

  if (const std::span cut = out.subspan(words.size()); !cut.empty()) {
    ASSIGN_OR_RETURN(std::string last, file.Read(offset + words.size(), word_bytes));
    std::ranges::reverse(last);
    std::memcpy(cut.data(), last.data(), cut.size());
  }
  return OkStatus();
}

}  // namespace

std::uint64_t Image::Append(const File& file, std::uint64_t file_offset, std::uint64_t size,
                            std::size_t swap_bytes) {
  const std::uint64_t begin = RoundUp(size_, kAlignment);
  size_ = begin + size;
  if (size > 0) runs_.push_back({&file, file_offset, begin, size_, swap_bytes});
  return begin;
}

Status Image::Read(std::uint64_t offset, std::span<std::byte> out) const {
  RETURN_IF_ERROR(Range::Within(size_, offset, out.size(), "read"));
  if (out.empty()) return OkStatus();
  if (offset % kAlignment != 0) {
    return Error(Reason::kInvalidArgument, "offset {} is no multiple of {}", offset, kAlignment);
  }
  const std::uint64_t end = offset + out.size();
  const auto between = [&](std::uint64_t from, std::uint64_t to) {
    return out.subspan(from - offset, to - from);
  };

  ReadBatch batch;
  std::uint64_t done = offset;
  for (auto run = std::ranges::upper_bound(runs_, offset, {}, &Run::end);
       run != runs_.end() && run->begin < end; ++run) {
    const std::uint64_t begin = std::max(run->begin, offset);
    std::ranges::fill(between(done, begin), std::byte{0});
    done = std::min(run->end, end);
    const File& file = *run->file;
    const std::uint64_t from = run->file_offset + (begin - run->begin);
    RETURN_IF_ERROR(run->swap_bytes > 1
                        ? file.About(ReadSwapped(file, from, run->swap_bytes, between(begin, done)))
                        : batch.Add(file, from, between(begin, done)));
  }
  std::ranges::fill(between(done, end), std::byte{0});
  return batch.Flush();
}

}  // namespace gpumemd::format
