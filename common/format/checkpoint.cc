#include "common/format/checkpoint.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "common/base/status.h"
#include "common/format/file_kind.h"
#include "common/format/gguf.h"
#include "common/format/hub_cache.h"
#include "common/format/image.h"
#include "common/format/model_folder.h"
#include "common/format/npy.h"
#include "common/format/safetensors.h"
#include "common/format/shard_index.h"
#include "common/format/weight_files.h"

namespace gpumemd::format {
namespace {

constexpr std::uint64_t kMaxShardHeaderBytes = 2 * kMaxHeaderBytes;

StatusOr<Header> ReadShardHeader(const File& file) {
  ASSIGN_OR_RETURN(const FileKind kind, KindOf(file));
  if (kind == FileKind::kSafetensors) return ReadSafetensorsHeader(file);
  return Error(Reason::kBadFile, "it is a shard, but not a safetensors file");
}

// With just the tensors that the index gives the shard.
StatusOr<Header> ReadShardHeader(const File& file, std::set<std::string> wanted) {
  ASSIGN_OR_RETURN(Header header, ReadShardHeader(file));
  std::erase_if(header.tensors,
                [&wanted](const StoredTensor& tensor) { return wanted.erase(tensor.name) == 0; });
  if (wanted.empty()) return header;
  return Error(Reason::kBadFile, "it lacks tensor {}{}, which the index says it holds",
               Quote(*wanted.begin()),
               wanted.size() > 1 ? Format(" and {} more", wanted.size() - 1) : "");
}

StatusOr<Header> ReadWholeGgufHeader(const File& file) {
  ASSIGN_OR_RETURN(Header header, ReadGgufHeader(file));
  const std::uint64_t end = header.tensors.empty() ? 0 : header.tensors.back().layout.end_byte();
  if (end <= file.size()) return header;
  return Error(Reason::kBadFile, "it is truncated: it has {} bytes of the {} that it describes",
               file.size(), end);
}

}  // namespace

class Checkpoint::Contents {
 public:
  Status AddFolder(const Entry& folder) {
    ASSIGN_OR_RETURN(const std::vector<Component> components, FindComponents(folder));
    RETURN_IF_ERROR(Annotate(side_files.AddFolder(folder),
                             "cannot keep the model's files; to do without, name its weights"));
    files = side_files.files();
    const bool is_library_folder = !files.empty();
    for (const auto& [prefix, weights, named_by_config] : components) {
      ASSIGN_OR_RETURN(const FileKind kind, AddFile(weights.entry, prefix));
      if (!is_library_folder || kind == FileKind::kGguf || kind == FileKind::kNpy) continue;
      side_files.AddText(UnshardedName(weights.path), "");
      if (named_by_config && kind == FileKind::kShardIndex) AddIndex(weights.path, prefix);
    }
    return OkStatus();
  }

  // `prefix` goes before the names of its tensors.
  StatusOr<FileKind> AddFile(const Entry& entry, const std::string& prefix) {
    ASSIGN_OR_RETURN(const OpenFile file, Keep(entry));
    auto kind = KindOf(*file);
    RETURN_IF_ERROR(file->About(kind.status()));
    if (*kind == FileKind::kShardIndex) RETURN_IF_ERROR(AddIndexed(entry, *file, prefix));
    if (*kind == FileKind::kGguf) RETURN_IF_ERROR(AddGguf(entry, *file, prefix));
    if (*kind == FileKind::kNpy) RETURN_IF_ERROR(Add(*file, ReadNpyHeader(*file), prefix));
    if (*kind == FileKind::kSafetensors) {
      RETURN_IF_ERROR(Add(*file, ReadSafetensorsHeader(*file), prefix));
    }
    return kind;
  }

  Status AddShards(const FileTree& tree, std::span<const std::string> paths) {
    for (const std::string& path : paths) {
      ASSIGN_OR_RETURN(const Entry entry, tree.Find(path));
      RETURN_IF_ERROR(Keep(entry));
    }
    for (const OpenFile& file : files) RETURN_IF_ERROR(Add(*file, ReadShardHeader(*file), ""));
    return OkStatus();
  }

  // Comes after all has been added.
  Status LayOut() {
    for (const auto& [name, found] : std::exchange(found_, {})) {
      const auto& [file, stored, swap_bytes] = found;
      const std::uint64_t offset =
          image.Append(*file, stored.begin_byte(), stored.size_bytes(), swap_bytes);
      auto layout = LayoutBuilder::Make(stored.dtype(), stored.shape(), stored.strides(), offset);
      if (!layout.ok()) return file->About(Error(Reason::kBadFile, "the checkpoint is too large"));
      tensors.push_back({name, *std::move(layout)});
    }
    for (const OpenFile& file : files) fingerprint += file->identity() + ';';
    return OkStatus();
  }

  std::vector<OpenFile> files;
  SideFiles side_files;
  Image image;
  std::vector<Tensor> tensors;
  Metadata metadata;
  std::string fingerprint;

 private:
  struct Found {
    const File* file;
    StridedLayout layout;  // In the file.
    std::size_t swap_bytes;
  };

  StatusOr<OpenFile> Keep(const Entry& entry) {
    ASSIGN_OR_RETURN(OpenFile file, entry->Open());
    return files.emplace_back(std::move(file));
  }

  StatusOr<OpenFile> KeepBeside(const Entry& entry, const std::string& name, std::string_view why) {
    const auto found = entry->Find(name);
    RETURN_IF_ERROR(Annotate(found.status(), why));
    return Keep(*found);
  }

  Status AddIndexed(const Entry& entry, const File& index_file, const std::string& prefix) {
    auto index = ReadShardIndex(index_file);
    RETURN_IF_ERROR(index_file.About(index.status()));
    // All are opened before any is read, so that fresh files settle together.
    std::vector<std::pair<OpenFile, std::set<std::string>>> shards;
    for (auto& [name, wanted] : *index) {
      ASSIGN_OR_RETURN(OpenFile file, KeepBeside(entry, name, "the index names the shard"));
      shards.emplace_back(std::move(file), std::move(wanted));
    }
    for (auto& [file, wanted] : shards) {
      RETURN_IF_ERROR(Add(*file, ReadShardHeader(*file, std::move(wanted)), prefix));
    }
    return OkStatus();
  }

  // `named` is any of the model's splits.
  Status AddGguf(const Entry& entry, const File& named, const std::string& prefix) {
    const auto own = ReadGgufHeader(named);
    const std::string own_name = std::filesystem::path(entry->path()).filename();
    const auto names = own.ok() ? GgufSplitNames(own_name, *own) : own.status();
    RETURN_IF_ERROR(named.About(names.status()));

    const std::size_t before = found_.size();
    std::vector<std::pair<OpenFile, Header>> splits;
    for (const std::string& name : *names) {
      ASSIGN_OR_RETURN(OpenFile file, KeepBeside(entry, name, "the model has another split"));
      const auto header = ReadWholeGgufHeader(*file);
      RETURN_IF_ERROR(Add(*file, header, prefix));
      const std::string path = prefix + (IsUtf8(name) ? name : Format("{}", splits.size())) +
                               std::string(name.ends_with(kGgufEnding) ? "" : kGgufEnding);
      RETURN_IF_ERROR(side_files.Add(path, file, std::min(header->size_bytes, file->size())));
      splits.emplace_back(std::move(file), *header);
    }
    for (std::size_t i = 0; i < splits.size(); ++i) {
      const auto& [file, header] = splits[i];
      RETURN_IF_ERROR(
          file->About(ExpectGgufSplit(header, i, splits.size(), found_.size() - before)));
    }
    return OkStatus();
  }

  // Stands in for the index at `path`, whose shards become one file.
  void AddIndex(const std::string& path, const std::string& prefix) {
    std::vector<std::string> names;
    for (const auto& [name, found] : found_) {
      if (name.starts_with(prefix)) names.push_back(name.substr(prefix.size()));
    }
    side_files.AddText(std::filesystem::path(path).lexically_normal(),
                       MakeShardIndex(names, UnshardedName(path).substr(prefix.size())));
  }

  Status Add(const File& file, StatusOr<Header> header, const std::string& prefix) {
    RETURN_IF_ERROR(file.About(header.status()));
    header_bytes_ += header->size_bytes;
    metadata.merge(header->metadata);  // Where files differ, the first counts.
    for (auto& [name, layout] : header->tensors) {
      found_.insert_or_assign(prefix + name, Found{&file, std::move(layout), header->swap_bytes});
    }
    if (header_bytes_ <= kMaxShardHeaderBytes && metadata.size() <= kMaxMetadataEntries) {
      return OkStatus();
    }
    return file.About(Error(Reason::kBadFile,
                            "with it, the shards have more than {} bytes of headers or {} metadata "
                            "entries",
                            kMaxShardHeaderBytes, kMaxMetadataEntries));
  }

  std::map<std::string, Found> found_;
  std::uint64_t header_bytes_ = 0;
};

StatusOr<Checkpoint> Checkpoint::Open(const FileTree& tree, std::string_view path) {
  ASSIGN_OR_RETURN(const Entry entry, FindModel(tree, path));
  return Open(entry);
}

StatusOr<Checkpoint> Checkpoint::Open(const Entry& entry) {
  auto contents = std::make_unique<Contents>();
  RETURN_IF_ERROR(entry->is_folder() ? contents->AddFolder(entry)
                                     : contents->AddFile(entry, "").status());
  RETURN_IF_ERROR(contents->LayOut());
  return Checkpoint(std::move(contents));
}

StatusOr<Checkpoint> Checkpoint::OpenShards(const FileTree& tree,
                                            std::span<const std::string> paths) {
  auto contents = std::make_unique<Contents>();
  RETURN_IF_ERROR(contents->AddShards(tree, paths));
  RETURN_IF_ERROR(contents->LayOut());
  return Checkpoint(std::move(contents));
}

Checkpoint::Checkpoint(std::unique_ptr<const Contents> contents) : contents_(std::move(contents)) {}
Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint& Checkpoint::operator=(Checkpoint&&) noexcept = default;
Checkpoint::~Checkpoint() = default;

const std::vector<Checkpoint::Tensor>& Checkpoint::tensors() const { return contents_->tensors; }

const Metadata& Checkpoint::metadata() const { return contents_->metadata; }

const Image& Checkpoint::image() const { return contents_->image; }

Status Checkpoint::Read(std::uint64_t offset, std::span<std::byte> out) const {
  return contents_->image.Read(offset, out);
}

StatusOr<FileContents> Checkpoint::ReadSideFiles() const { return contents_->side_files.Read(); }

const std::string& Checkpoint::fingerprint() const { return contents_->fingerprint; }

Stamps Checkpoint::ExamineStamps() const {
  Stamps worst = Stamps::kReliable;
  for (const auto& file : contents_->files) worst = std::max(worst, file->ExamineStamps());
  return worst;
}

Status Checkpoint::ExpectUnchanged() const {
  for (const auto& file : contents_->files) RETURN_IF_ERROR(file->About(file->ExpectUnchanged()));
  return OkStatus();
}

}  // namespace gpumemd::format
