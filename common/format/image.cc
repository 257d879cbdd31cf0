#include "common/format/image.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>

#include "common/base/bytes.h"
#include "common/base/range.h"
#include "common/base/status.h"

namespace gpumemd::format {
namespace {

// Skipping more of a response than this takes longer than another request.
constexpr std::uint64_t kLongestSkip = 1 << 20;

// `reader` is one of `file`, or null.
Status Scatter(const File& file, FileReader* reader, std::uint64_t offset, std::span<iovec> parts) {
  if (reader != nullptr) return reader->Scatter(offset, parts);
  std::uint64_t end = offset;
  for (const iovec& part : parts) end += part.iov_len;
  return file.OpenReader(end)->Scatter(offset, parts);
}

// Joins reads that continue each other in a file.
class ReadBatch {
 public:
  explicit ReadBatch(FileReader* reader) : reader_(reader) {}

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
    const Status status = Scatter(*file_, reader_, begin_, parts_);
    parts_.clear();
    begin_ = end_;
    return file_->About(status);
  }

 private:
  FileReader* const reader_;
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
Status ReadSwapped(const File& file, FileReader* reader, std::uint64_t offset,
                   std::size_t word_bytes, std::span<std::byte> out) {
  const std::span words = out.first(out.size() / word_bytes * word_bytes);
  iovec part{words.data(), words.size()};
  if (!words.empty()) RETURN_IF_ERROR(Scatter(file, reader, offset, {&part, 1}));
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

Status FeedFromFile(const File& file, std::uint64_t begin, std::uint64_t end, Verifier& verifier) {
  if (begin == end) return OkStatus();
  const auto reader = file.OpenReader(end);
  std::vector<std::byte> buffer(std::min(end - begin, kLongestSkip));
  for (; begin < end; begin += buffer.size()) {
    buffer.resize(std::min<std::uint64_t>(buffer.size(), end - begin));
    iovec part{buffer.data(), buffer.size()};
    RETURN_IF_ERROR(reader->Scatter(begin, {&part, 1}));
    verifier.Update(buffer);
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

Status Image::Read(std::uint64_t offset, std::span<std::byte> out, FileReader* reader) const {
  RETURN_IF_ERROR(Range::Within(size_, offset, out.size(), "read"));
  if (out.empty()) return OkStatus();
  if (offset % kAlignment != 0) {
    return Error(Reason::kInvalidArgument, "offset {} is no multiple of {}", offset, kAlignment);
  }
  const std::uint64_t end = offset + out.size();
  const auto between = [&](std::uint64_t from, std::uint64_t to) {
    return out.subspan(from - offset, to - from);
  };

  ReadBatch batch(reader);
  std::uint64_t done = offset;
  for (auto run = std::ranges::upper_bound(runs_, offset, {}, &Run::end);
       run != runs_.end() && run->begin < end; ++run) {
    const std::uint64_t begin = std::max(run->begin, offset);
    std::ranges::fill(between(done, begin), std::byte{0});
    done = std::min(run->end, end);
    const File& file = *run->file;
    const std::uint64_t from = run->file_offset + (begin - run->begin);
    RETURN_IF_ERROR(
        run->swap_bytes > 1
            ? file.About(ReadSwapped(file, reader, from, run->swap_bytes, between(begin, done)))
            : batch.Add(file, from, between(begin, done)));
  }
  std::ranges::fill(between(done, end), std::byte{0});
  return batch.Flush();
}

std::vector<Image::Run> Image::InFileOrder(std::span<const ByteRange> wanted) const {
  std::vector<Run> parts;
  for (const ByteRange& range : wanted) {
    for (auto run = std::ranges::upper_bound(runs_, range.begin, {}, &Run::end);
         run != runs_.end() && run->begin < range.end; ++run) {
      Run& part = parts.emplace_back(*run);
      part.begin = std::max(run->begin, range.begin);
      part.end = std::min(run->end, range.end);
      part.file_offset += part.begin - run->begin;
    }
  }
  std::ranges::sort(parts, {}, [](const Run& run) { return std::tie(run.file, run.file_offset); });
  return parts;
}

std::vector<Image::Stripe> Image::PlanStripes(std::span<const ByteRange> wanted,
                                              std::uint64_t stripe_bytes) const {
  std::vector<Stripe> stripes;
  if (runs_.empty() || runs_.front().file->access() == File::Access::kRandom) {
    for (const ByteRange& range : wanted) {
      for (std::uint64_t offset = range.begin; offset < range.end; offset += stripe_bytes) {
        stripes.push_back({{{offset, std::min(offset + stripe_bytes, range.end)}}});
      }
    }
    return stripes;
  }

  std::uint64_t room = 0;
  for (Run run : InFileOrder(wanted)) {
    const bool whole = run.file->access() == File::Access::kSequential;
    while (run.begin < run.end) {
      const bool follows = !stripes.empty() && stripes.back().file == run.file &&
                           stripes.back().file_end <= run.file_offset;
      if (!follows || room == 0 ||
          (!whole && run.file_offset - stripes.back().file_end > kLongestSkip)) {
        stripes.push_back({.file = run.file});
        room = whole ? UINT64_MAX : stripe_bytes;
      }
      const std::uint64_t size = std::min(room, run.end - run.begin);
      std::vector<ByteRange>& ranges = stripes.back().ranges;
      if (ranges.empty() || ranges.back().end != run.begin) ranges.push_back({run.begin});
      ranges.back().end = std::min(RoundUp(run.begin + size, kAlignment), size_);
      room -= RoundUp(size, kAlignment);
      run.begin += size;
      stripes.back().file_end = run.file_offset += size;
    }
  }
  std::ranges::sort(stripes, {}, [](const Stripe& one) { return one.ranges.front().begin; });
  return stripes;
}

std::vector<const File*> Image::files() const {
  std::set<const File*> files;
  for (const Run& run : runs_) files.insert(run.file);
  return {files.begin(), files.end()};
}

Status Image::Verify(const File& file, const Feed& feed) const {
  const std::unique_ptr<Verifier> verifier = file.NewVerifier();
  if (!verifier) return OkStatus();
  std::vector<Run> runs;
  std::ranges::copy_if(runs_, std::back_inserter(runs), [&file](const Run& run) {
    return run.file == &file && run.swap_bytes <= 1;
  });
  std::ranges::sort(runs, {}, &Run::file_offset);
  std::uint64_t done = 0;
  for (const Run& run : runs) {
    if (run.file_offset < done) continue;
    RETURN_IF_ERROR(file.About(FeedFromFile(file, done, run.file_offset, *verifier)));
    RETURN_IF_ERROR(feed({run.begin, run.end}, *verifier));
    done = run.file_offset + (run.end - run.begin);
  }
  RETURN_IF_ERROR(file.About(FeedFromFile(file, done, file.size(), *verifier)));
  return file.About(verifier->Finish());
}

}  // namespace gpumemd::format
