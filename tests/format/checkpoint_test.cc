// Whole checkpoints: their files, their image, and noticing change.

#include "tests/format/files.h"

namespace gpumemd::format {
namespace {

using Checkpoints = WithRoot;

constexpr const char* kIndex = "m/model.safetensors.index.json";

std::uint64_t ReadCalls() {
  std::ifstream counters("/proc/self/io");
  std::string name;
  std::uint64_t value = 0;
  while (counters >> name >> value && name != "syscr:") continue;
  return value;
}

TEST_F(Checkpoints, AnyPartOfTheImageHasAlignedTensorsAndZerosBetween) {
  std::mt19937 random(1);
  std::vector<std::pair<std::string, std::string>> tensors;
  std::string expected;
  for (const std::size_t size : {1, 256, 0, 255, 257, 512, 3, 5000, 0}) {
    std::string bytes(size, '\0');
    for (char& byte : bytes) byte = static_cast<char>(1 + random() % 255);
    tensors.emplace_back(std::to_string(tensors.size()), bytes);
    expected.resize(RoundUp(expected.size(), 256));
    expected += bytes;
  }
  std::ranges::shuffle(tensors, random);  // The image has them by name.
  Write("x", SafetensorsOf(tensors));
  const Checkpoint checkpoint = Must(Open("x"));
  ASSERT_EQ(checkpoint.image_bytes(), expected.size());
  for (std::size_t offset = 0; offset < expected.size(); offset += 256) {
    for (const std::size_t size : {0, 1, 255, 256, 700, 100'000}) {
      std::string part(std::min(size, expected.size() - offset), '?');
      ASSERT_OK(checkpoint.Read(offset, std::as_writable_bytes(std::span(part))));
      ASSERT_EQ(part, expected.substr(offset, size)) << offset << " " << size;
    }
  }
  ByteVector one(1);
  EXPECT_FAILS(kOutOfRange, "exceeds", checkpoint.Read(expected.size(), one));
  EXPECT_FAILS(kInvalidArgument, "multiple of 256", checkpoint.Read(1, one));
}

TEST_F(Checkpoints, ManyTinyTensorsTakeFewSystemCalls) {
  std::vector<std::pair<std::string, std::string>> tensors(20'000);
  for (int i = 100'000; auto& [name, bytes] : tensors) name = bytes = std::to_string(i++);
  Write("x", SafetensorsOf(tensors));
  const Checkpoint checkpoint = Must(Open("x"));
  ASSERT_EQ(checkpoint.tensors().size(), tensors.size());
  const std::uint64_t before = ReadCalls();
  const std::string image = ImageOf(checkpoint);
  const std::uint64_t calls = ReadCalls() - before;
  for (std::size_t i = 0; i < tensors.size(); ++i) ASSERT_EQ(&image[256 * i], tensors[i].second);
  if (calls == 0) GTEST_SKIP() << "this kernel does not count a process's reads";
  EXPECT_LT(calls, 25);
}

TEST_F(Checkpoints, BigEndianIsSwappedWhereverAReadEnds) {
  const std::map<std::string, std::string> swapped = {{"i2", "badcfehgjilknmpo"},
                                                      {"f4", "dcbahgfelkjiponm"},
                                                      {"c8", "dcbahgfelkjiponm"},
                                                      {"u8", "hgfedcbaponmlkji"},
                                                      {"c16", "hgfedcbaponmlkji"}};
  for (const auto& [type, expected] : swapped) {
    Write("x", Npy(fmt::format("{{'descr':'>{}','fortran_order':False,'shape':({},)}}", type,
                               16 / std::stoi(type.substr(1))),
                   "abcdefghijklmnop"));
    const Checkpoint checkpoint = Must(Open("x"));
    for (std::size_t size = 0; size <= 16; ++size) {
      std::string part(size, '?');
      ASSERT_OK(checkpoint.Read(0, std::as_writable_bytes(std::span(part))));
      EXPECT_EQ(part, expected.substr(0, size)) << type;
    }
  }
}

TEST_F(Checkpoints, EachTensorComesOnlyFromTheShardThatTheIndexNames) {
  Write(kIndex, R"({"weight_map": {"a": "2.st", "b": "1.st", "c": "1.st"}})");
  Write("m/1.st", SafetensorsOf({{"c", "C"}, {"a", "stale"}, {"b", "B"}}));
  Write("m/2.st", SafetensorsOf({{"unlisted", "?"}, {"a", "A"}}));
  for (const char* path : {"m", "m/", kIndex}) EXPECT_EQ(Summary(Open(path)), "a=A b=B c=C ");
  EXPECT_EQ(Must(Open("m")).metadata(), (Metadata{{"format", "pt"}}));
}

TEST_F(Checkpoints, AFaultyShardIsNamed) {
  Write(kIndex, R"({"metadata": {"total_size": 1}, "weight_map": {"a": "1.st", "b": "1.st"}})");
  EXPECT_FAILS(kUnknownFile, "m/1.st\": No such file", Open("m"));
  Write("m/1.st", SafetensorsOf({{"a", "A"}}));
  EXPECT_FAILS(kBadFile, "m/1.st\": it lacks tensor \"b\"", Open("m"));
  Write("m/1.st", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_FAILS(kBadFile, "m/1.st\": it is a Git LFS pointer", Open("m"));
  Write(kIndex, R"({"weight_map": {"a": "model.safetensors.index.json"}})");
  EXPECT_FAILS(kBadFile, "not a safetensors file", Open("m"));
}

TEST_F(Checkpoints, ALongPathKeepsItsEndInAMessage) {
  const std::string path = std::string(250, 'd') + "/weights";
  Write(path, "");
  EXPECT_FAILS(kBadFile, "dd/weights\": it is empty", Open(path));
}

TEST_F(Checkpoints, AFolderIsNeverGuessedAt) {
  Write("m/config.json", "{}");
  EXPECT_FAILS(kUnknownFile, "or .npy file, only \"config.json\"", Open("m"));
  Write("m/x.npy", Npy("{'descr':'u1','fortran_order':False,'shape':()}", "N"));
  EXPECT_EQ(Summary(Open("m")), "data=N ");
  Write("m/pytorch_model.bin", "");
  EXPECT_FAILS(kBadFile, "only pickles (\"pytorch_model.bin\")", Open("m"));
  Write("m/a.safetensors", SafetensorsOf({{"w", "A"}}));
  Write("m/._a.safetensors", "left by an archiver");
  EXPECT_FAILS(kBadFile, R"(its model is in "pytorch_model.bin")", Open("m"));
  fs::rename(root / "m/pytorch_model.bin", root / "m/training_args.bin");
  EXPECT_EQ(Summary(Open("m")), "w=A ");
  Write("m/b.safetensors", SafetensorsOf({{"w", "B"}}));
  EXPECT_FAILS(kBadFile, R"(name one: "a.safetensors", "b.safetensors")", Open("m"));
  Write("m/b.safetensors.index.json", R"({"weight_map": {"w": "b.safetensors"}})");
  EXPECT_EQ(Summary(Open("m")), "w=B ");
  Write("m/model.safetensors", SafetensorsOf({{"w", "M"}}));
  EXPECT_EQ(Summary(Open("m")), "w=M ");
}

TEST_F(Checkpoints, TransformersPrefersOneFileAndDiffusersAnIndex) {
  for (const std::string stem : {"t/model", "d/diffusion_pytorch_model"}) {
    Write(stem + ".safetensors", SafetensorsOf({{"w", "single"}}));
    Write(stem + ".safetensors.index.json", R"({"weight_map": {"w": "../shard"}})");
    Write(stem + ".safetensors.fp16.index.json", "not even read");
  }
  Write("shard", SafetensorsOf({{"w", "sharded"}}));
  EXPECT_EQ(Summary(Open("t")), "w=single ");
  EXPECT_EQ(Summary(Open("d")), "w=sharded ");
}

TEST_F(Checkpoints, AConfigNamesWeightsOnlyBeneathTheRoots) {
  Write("m/model.safetensors", SafetensorsOf({{"w", "usual"}}));
  Write("m/sub/own.safetensors", SafetensorsOf({{"w", "named"}}));
  Write("m/config.json", R"({"transformers_weights": "sub/own.safetensors"})");
  EXPECT_EQ(Summary(Open("m")), "w=named ");
  fs::rename(root / "m/sub", top / "sub");
  Link("m/sub", top / "sub");
  EXPECT_FAILS(kPermissionDenied, "outside the model roots", Open("m"));
}

TEST_F(Checkpoints, OneShardIsNotTakenForTheModel) {
  Write("m/model-00001-of-00002.safetensors", SafetensorsOf({{"w", "A"}}));
  EXPECT_FAILS(kUnknownFile, "not their .safetensors.index.json", Open("m"));
  EXPECT_EQ(Summary(Open("m/model-00001-of-00002.safetensors")), "w=A ");
}

TEST_F(Checkpoints, AHuggingFaceCacheLoadsBySnapshotOrByModel) {
  const std::string model = "models--org--name";
  Write(model + "/blobs/1", R"({"weight_map": {"w": "shard.safetensors"}})");
  Write(model + "/blobs/2", SafetensorsOf({{"w", "new"}}));
  Write(model + "/blobs/3", SafetensorsOf({{"w", "old"}}));
  Link(model + "/snapshots/aa/model.safetensors", "../../blobs/3");
  EXPECT_EQ(Summary(Open(model)), "w=old ");
  Link(model + "/snapshots/bb/model.safetensors.index.json", "../../blobs/1");
  Link(model + "/snapshots/bb/shard.safetensors", "../../blobs/2");
  EXPECT_FAILS(kUnknownFile, R"(snapshots ("aa", "bb"))", Open(model));
  Write(model + "/refs/main", "bb\n");
  for (const char* rest : {"", "/snapshots/bb", "/snapshots/bb/model.safetensors.index.json"}) {
    EXPECT_EQ(Summary(Open(model + rest)), "w=new ");
  }
  for (const char* id : {"org/name", "org/name@main", "org/name@bb"}) {
    EXPECT_EQ(Summary(Open(id)), "w=new ") << id;
  }
  EXPECT_EQ(Summary(Open("org/name@aa")), "w=old ");
  EXPECT_FAILS(kUnknownFile, R"(snapshots ("aa", "bb"))", Open("org/name@v2"));
  EXPECT_FAILS(kUnknownFile, "models--org--other", Open("org/other"));
  fs::remove_all(root / model / "blobs");
  EXPECT_FAILS(kUnknownFile, R"(dangling link to "../../blobs/1")", Open(model));
}

TEST_F(Checkpoints, TheRootAdvisedForAHuggingFaceCacheReachesItsSharedBlobs) {
  const fs::path model = root / "models--org--name";
  const fs::path snapshot = model / "snapshots/aa";
  Write("blobs/12/1234", SafetensorsOf({{"w", "shared"}}));
  Link(model / "blobs/etag", "../../blobs/12/1234");
  Link(snapshot / "model.safetensors", "../../blobs/etag");
  Link("../alias", model);
  const auto open = [&snapshot](std::vector<std::string> roots) {
    return Checkpoint::Open(FileTree::Beneath(std::move(roots)), snapshot.string());
  };
  const std::string advice = "--model-root " + Quote(root.string());
  for (const fs::path& narrow : {snapshot, model, top / "alias"}) {
    EXPECT_FAILS(kPermissionDenied, advice, open({top / "other", narrow})) << narrow;
  }
  EXPECT_EQ(Summary(open({model, root})), "w=shared ");
  EXPECT_EQ(Summary(open({model, root / "blobs"})), "w=shared ");

  fs::rename(model, root / "mounted");
  EXPECT_FAILS(kPermissionDenied, "the whole cache must be mounted",
               Checkpoint::Open(FileTree::Beneath({root / "mounted"}), "."));
  fs::remove_all(root / "blobs");
  EXPECT_FAILS(kUnknownFile, "mount or copy the whole cache", Open("mounted"));
}

TEST_F(Checkpoints, TheFingerprintFollowsEveryFile) {
  const std::string index = R"({"weight_map": {"w": "1.st"}})";
  Write(kIndex, index);
  Write("m/1.st", SafetensorsOf({{"w", "A"}}));
  for (const char* path : {kIndex, "m/1.st"}) {
    const Checkpoint before = Must(Open("m"));
    EXPECT_EQ(Must(Open(root / kIndex)).fingerprint(), before.fingerprint());
    EXPECT_OK(before.ExpectUnchanged());
    // The same size, and the old modification time put back.
    const auto modified = fs::last_write_time(root / path);
    Write(path, path == kIndex ? index : SafetensorsOf({{"w", "B"}}));
    fs::last_write_time(root / path, modified);
    EXPECT_NE(Must(Open("m")).fingerprint(), before.fingerprint());
    EXPECT_FAILS(kBadFile, std::string(path) + "\": it changed", before.ExpectUnchanged());
  }
}

// Recent kernels stamp a file finely once it has been examined, so a rewrite alone shows little.
TEST_F(Checkpoints, OpenOutlastsTheTickInWhichAFileWasWritten) {
  for (const char* bytes : {"A", "B", "C"}) {
    Write("x", SafetensorsOf({{"w", bytes}}));
    const Checkpoint checkpoint = Must(Open("x"));
    EXPECT_GE(fs::file_time_type::clock::now() - fs::last_write_time(root / "x"),
              std::chrono::milliseconds(10));
    Write("x", SafetensorsOf({{"w", "Z"}}));
    EXPECT_FAILS(kBadFile, "changed", checkpoint.ExpectUnchanged());
  }
}

TEST_F(Checkpoints, AFileThatShrinksFailsItsRead) {
  Write("x", SafetensorsOf({{"a", "123"}, {"b", "456"}}));
  const Checkpoint checkpoint = Must(Open("x"));
  fs::resize_file(root / "x", fs::file_size(root / "x") - 1);
  ByteVector image(checkpoint.image_bytes());
  EXPECT_FAILS(kBadFile, "x\": it changed while it was read", checkpoint.Read(0, image));
}

}  // namespace
}  // namespace gpumemd::format
