#include "common/format/side_files.h"

#include <algorithm>
#include <climits>

#include "common/base/status.h"
#include "common/format/model_folder.h"

namespace gpumemd::format {

Status CheckSideFilePath(std::string_view path) {
  const auto is_name = [](std::string_view part) {
    return !part.empty() && part != "." && part != ".." && part.size() <= NAME_MAX &&
           part.find('\0') == std::string_view::npos;
  };
  if (std::ranges::all_of(Split(path, '/'), is_name)) return OkStatus();
  return Error(Reason::kInvalidArgument,
               "the file {} needs a relative path of plain names, such as \"unet/config.json\"",
               Quote(path));
}

Status SideFiles::AddFolder(const Entry& folder) {
  ASSIGN_OR_RETURN(const auto found, FindSideFiles(folder));
  for (const auto& [path, entry] : found) {
    ASSIGN_OR_RETURN(OpenFile file, entry->Open());
    const std::uint64_t size = file->size();
    // No tokenizer is that large, so it is data that merely lies there.
    if (size > kMaxHeaderBytes) continue;
    RETURN_IF_ERROR(Add(path, std::move(file), size));
  }
  return OkStatus();
}

Status SideFiles::Add(std::string path, OpenFile file, std::uint64_t size) {
  bytes_ += size;
  if (bytes_ > kMaxSideFileBytes) {
    return file->About(Error(Reason::kBadFile,
                             "with it, the files beside the weights have more than {} bytes",
                             kMaxSideFileBytes));
  }
  ranges_.push_back({std::move(path), std::move(file), size});
  return OkStatus();
}

void SideFiles::AddText(std::string path, std::string text) {
  texts_.insert_or_assign(std::move(path), std::move(text));
}

std::vector<OpenFile> SideFiles::files() const {
  std::vector<OpenFile> files(ranges_.size());
  std::ranges::transform(ranges_, files.begin(), &Range::file);
  return files;
}

StatusOr<FileContents> SideFiles::Read() const {
  FileContents contents = texts_;
  for (const auto& [path, file, size] : ranges_) {
    auto bytes = file->Read(0, size);
    RETURN_IF_ERROR(file->About(bytes.ok() ? file->ExpectUnchanged() : bytes.status()));
    contents[path] = *std::move(bytes);
  }
  return contents;
}

}  // namespace gpumemd::format
