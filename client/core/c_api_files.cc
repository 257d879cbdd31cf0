// The functions of gpumemd/core.h about checkpoints and files.

#include "client/core/c_api.h"
#include "common/format/file_tree.h"
#include "common/format/side_files.h"

namespace gpumemd::core {
namespace {

Status HandOver(StatusOr<format::Checkpoint> opened, gpumemd_checkpoint** checkpoint) {
  RETURN_IF_ERROR(opened.status());
  auto made = std::make_unique<gpumemd_checkpoint>(gpumemd_checkpoint{*std::move(opened)});
  for (const auto& [name, layout] : made->checkpoint.tensors()) {
    made->tensors.push_back({name.data(), name.size(), nullptr, static_cast<int>(layout.dtype()),
                             layout.shape().size(), layout.shape().data(), layout.strides().data(),
                             layout.offset_bytes()});
  }
  for (const auto& [key, value] : made->checkpoint.metadata()) {
    made->metadata.push_back({key.data(), key.size(), value.data(), value.size()});
  }
  made->contents = {made->checkpoint.image_bytes(), made->tensors.size(), made->tensors.data(),
                    made->metadata.size(), made->metadata.data()};
  *checkpoint = made.release();
  return OkStatus();
}

Status HandOver(const StatusOr<format::FileContents>& files, gpumemd_file_sink sink) {
  RETURN_IF_ERROR(files.status());
  for (const auto& [path, bytes] : *files) {
    sink.take(sink.context, path.c_str(), bytes.data(), bytes.size());
  }
  return OkStatus();
}

}  // namespace

extern "C" {
// NOLINTBEGIN(readability-identifier-naming): these have C's names.
gpumemd_error* gpumemd_checkpoint_open(const char* path, gpumemd_checkpoint** checkpoint) {
  return Guarded([&] {
    return HandOver(format::Checkpoint::Open(format::FileTree::Anywhere(), path), checkpoint);
  });
}

gpumemd_error* gpumemd_checkpoint_open_shards(const char* const* paths, size_t count,
                                              gpumemd_checkpoint** checkpoint) {
  return Guarded([&] {
    const std::vector<std::string> shards(paths, paths + count);
    return HandOver(format::Checkpoint::OpenShards(format::FileTree::Anywhere(), shards),
                    checkpoint);
  });
}

void gpumemd_checkpoint_free(gpumemd_checkpoint* checkpoint) { delete checkpoint; }

const gpumemd_checkpoint_contents* gpumemd_checkpoint_describe(
    const gpumemd_checkpoint* checkpoint) {
  return &checkpoint->contents;
}

gpumemd_error* gpumemd_checkpoint_read(const gpumemd_checkpoint* checkpoint, uint64_t offset,
                                       void* out, size_t size) {
  return Guarded(
      [&] { return checkpoint->checkpoint.Read(offset, {static_cast<std::byte*>(out), size}); });
}

gpumemd_error* gpumemd_checkpoint_expect_unchanged(const gpumemd_checkpoint* checkpoint) {
  return Guarded([&] { return checkpoint->checkpoint.ExpectUnchanged(); });
}

gpumemd_error* gpumemd_checkpoint_read_side_files(const gpumemd_checkpoint* checkpoint,
                                                  gpumemd_file_sink sink) {
  return Guarded([&] { return HandOver(checkpoint->checkpoint.ReadSideFiles(), sink); });
}

gpumemd_error* gpumemd_folder_read_side_files(const char* path, gpumemd_file_sink sink) {
  return Guarded([&]() -> Status {
    ASSIGN_OR_RETURN(const format::Entry folder, format::FileTree::Anywhere().Find(path));
    format::SideFiles files;
    RETURN_IF_ERROR(files.AddFolder(folder));
    return HandOver(files.Read(), sink);
  });
}

gpumemd_error* gpumemd_file_is_stamped(const char* path, bool* stamped) {
  return Guarded([&]() -> Status {
    ASSIGN_OR_RETURN(const format::Entry entry, format::FileTree::Anywhere().Find(path));
    ASSIGN_OR_RETURN(const format::OpenFile file, entry->Open());
    file->Settle();
    *stamped = file->ExamineStamps() == format::Stamps::kReliable;
    return OkStatus();
  });
}
// NOLINTEND(readability-identifier-naming)
}  // extern "C"
}  // namespace gpumemd::core
