#include "common/format/checkpoint.h"

#include <algorithm>
#include <deque>

#include "common/base/status.h"
#include "common/format/file.h"
#include "common/format/file_kind.h"
#include "common/format/file_tree.h"
#include "common/format/image.h"
#include "common/format/model_folder.h"
#include "common/format/npy.h"
#include "common/format/safetensors.h"
#include "common/format/shard_index.h"

namespace gpumemd::format {
namespace {

constexpr std::uint64_t kMaxShardHeaderBytes = 2 * kMaxHeaderBytes;

// The header of a shard, with just the tensors that the index gives it.
StatusOr<Header> ReadShardHeader(const File& file, std::set<std::string> wanted) {
  ASSIGN_OR_RETURN(const FileKind kind, KindOf(file));
  if (kind != FileKind::kSafetensors) {
    return Error(Reason::kBadFile, "it is a shard, but not a safetensors file");
  }
  ASSIGN_OR_RETURN(Header header, ReadSafetensorsHeader(file));
  std::erase_if(header.tensors,
                [&wanted](const StoredTensor& tensor) { return wanted.erase(tensor.name) == 0; });
  if (wanted.empty()) return header;
  return Error(Reason::kBadFile, "it lacks tensor {}{}, which the index says it holds",
               Quote(*wanted.begin()),
               wanted.size() > 1 ? Format(" and {} more", wanted.size() - 1) : "");
}

}  // namespace

class Checkpoint::Contents {
 public:
  Status Load(const Entry& entry) {
    ASSIGN_OR_RETURN(const File* file, Keep(entry));
    const auto kind = KindOf(*file);
    RETURN_IF_ERROR(file->About(kind.status()));
    if (*kind == FileKind::kShardIndex) return LoadShards(entry, *file);
    return Add(*file,
               *kind == FileKind::kNpy ? ReadNpyHeader(*file) : ReadSafetensorsHeader(*file));
  }

  std::deque<File> files;  // Its elements stay where they are, for the image.
  Image image;
  std::vector<Tensor> tensors;
  Metadata metadata;
  std::string fingerprint;

 private:
  StatusOr<const File*> Keep(const Entry& entry) {
    ASSIGN_OR_RETURN(File file, entry.Open());
    fingerprint += file.identity() + ';';
    return &files.emplace_back(std::move(file));
  }

  Status LoadShards(const Entry& entry, const File& index_file) {
    auto index = ReadShardIndex(index_file);
    RETURN_IF_ERROR(index_file.About(index.status()));
    // All are opened before any is read, so that fresh files settle together.
    std::vector<std::pair<const File*, std::set<std::string>>> shards;
    for (auto& [name, wanted] : *index) {
      const auto found = entry.Find(name);
      RETURN_IF_ERROR(Annotate(found.status(), "the index names the shard"));
      ASSIGN_OR_RETURN(const File* file, Keep(*found));
      shards.emplace_back(file, std::move(wanted));
    }
    for (auto& [file, wanted] : shards) {
      RETURN_IF_ERROR(Add(*file, ReadShardHeader(*file, std::move(wanted))));
      if (header_bytes_ > kMaxShardHeaderBytes || metadata.size() > kMaxMetadataEntries) {
        return index_file.About(
            Error(Reason::kBadFile,
                  "its shards have more than {} bytes of headers or {} metadata entries",
                  kMaxShardHeaderBytes, kMaxMetadataEntries));
      }
    }
    return OkStatus();
  }

  Status Add(const File& file, StatusOr<Header> header) {
    RETURN_IF_ERROR(file.About(header.status()));
    header_bytes_ += header->size_bytes;
    metadata.merge(header->metadata);  // Where shards differ, the first counts.
    for (auto& [name, stored] : header->tensors) {
      const std::uint64_t offset =
          image.Append(file, stored.begin_byte(), stored.size_bytes(), header->swap_bytes);
      auto layout = LayoutBuilder::Make(stored.dtype(), stored.shape(), stored.strides(), offset);
      if (!layout.ok()) return file.About(Error(Reason::kBadFile, "the checkpoint is too large"));
      tensors.push_back({std::move(name), *std::move(layout)});
    }
    return OkStatus();
  }

  std::uint64_t header_bytes_ = 0;
};

StatusOr<Checkpoint> Checkpoint::Open(const FileTree& tree, std::string_view path) {
  ASSIGN_OR_RETURN(Entry entry, tree.Find(path));
  if (entry.is_folder()) {
    ASSIGN_OR_RETURN(entry, FindCheckpointIn(entry));
  }
  auto contents = std::make_unique<Contents>();
  RETURN_IF_ERROR(contents->Load(entry));
  return Checkpoint(std::move(contents));
}

Checkpoint::Checkpoint(std::unique_ptr<const Contents> contents) : contents_(std::move(contents)) {}
Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint& Checkpoint::operator=(Checkpoint&&) noexcept = default;
Checkpoint::~Checkpoint() = default;

const std::vector<Checkpoint::Tensor>& Checkpoint::tensors() const { return contents_->tensors; }

const Metadata& Checkpoint::metadata() const { return contents_->metadata; }

std::uint64_t Checkpoint::image_bytes() const { return contents_->image.size(); }

Status Checkpoint::Read(std::uint64_t offset, std::span<std::byte> out) const {
  return contents_->image.Read(offset, out);
}

const std::string& Checkpoint::fingerprint() const { return contents_->fingerprint; }

Stamps Checkpoint::ExamineStamps() const {
  Stamps worst = Stamps::kReliable;
  for (const File& file : contents_->files) worst = std::max(worst, file.ExamineStamps());
  return worst;
}

Status Checkpoint::ExpectUnchanged() const {
  for (const File& file : contents_->files) RETURN_IF_ERROR(file.About(file.ExpectUnchanged()));
  return OkStatus();
}

}  // namespace gpumemd::format
