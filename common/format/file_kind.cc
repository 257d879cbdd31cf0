#include "common/format/file_kind.h"

#include <algorithm>
#include <array>

#include "common/base/status.h"
#include "common/format/gguf.h"
#include "common/format/npy.h"

namespace gpumemd::format {
namespace {

using namespace std::string_view_literals;

struct Impostor {
  std::string_view start;
  std::string_view what;
  std::string_view remedy;
};

constexpr std::string_view kPickle = "a pickle, which can run code and never loads";

constexpr auto kImpostors = std::to_array<Impostor>({
    {"version https://git-lfs", "a Git LFS pointer, not the file itself", "run `git lfs pull`"},
    {"PK\x03\x04",
     "a zip archive: a PyTorch pickle (.bin, .pt), which can run code and never loads, or a .npz",
     kHowToConvert},
    {"\x80\x02", kPickle, kHowToConvert},
    {"\x80\x03", kPickle, kHowToConvert},
    {"\x80\x04", kPickle, kHowToConvert},
    {"\x80\x05", kPickle, kHowToConvert},
    {"\x89HDF", "an HDF5 file", "only safetensors, GGUF and .npy load"},
    {"<!", "a web page, perhaps from a download that failed"},
    {"<html", "a web page, perhaps from a download that failed"},
    {"\0\0\0\0\0\0\0\0"sv, "blank at its start, as if a download or a copy did not finish"},
});

// White space, and the bytes of byte order marks and wide characters. Text in the wrong encoding
// thus reaches the reader of indexes, which says so.
constexpr std::string_view kBeforeIndex = " \t\r\n\xEF\xBB\xBF\xFE\xFF\0"sv;

bool OpensObject(std::string_view text, std::string_view skipped) {
  const std::size_t first = text.find_first_not_of(skipped);
  return first == std::string_view::npos || text[first] == '{';
}

}  // namespace

StatusOr<FileKind> KindOf(const Source& source) {
  if (source.size() == 0) return Error(Reason::kBadFile, "it is empty, as if truncated");
  ASSIGN_OR_RETURN(const std::string bytes,
                   source.Read(0, std::min<std::uint64_t>(source.size(), 64)));
  const std::string_view start = bytes;
  const bool has_length = start.size() >= 8 && start.substr(4, 4) == "\0\0\0\0"sv;
  // The low half of a header's length can look like anything, so this comes first.
  if (has_length && OpensObject(start.substr(8), " \t\r\n")) return FileKind::kSafetensors;
  if (start.starts_with(kGgufMagic)) return FileKind::kGguf;
  if (start.starts_with(kNpyMagic)) return FileKind::kNpy;
  for (const Impostor& impostor : kImpostors) {
    if (start.starts_with(impostor.start)) {
      return Error(Reason::kBadFile, "it is {}{}{}", impostor.what,
                   impostor.remedy.empty() ? "" : "; ", impostor.remedy);
    }
  }
  // The parser of safetensors says what is wrong with a damaged header or a truncated length.
  if (has_length || (start.size() < 8 && !start.starts_with('{'))) return FileKind::kSafetensors;
  if (OpensObject(start, kBeforeIndex)) return FileKind::kShardIndex;
  return Error(
      Reason::kBadFile,
      "it is not a safetensors file, a GGUF or .npy file, or a JSON index: it begins with {}",
      Quote(start));
}

}  // namespace gpumemd::format
