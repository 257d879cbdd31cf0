// Loading files through the library. tests/format and tests/programs cover the formats.

#include <future>

#include "tests/conformance/fixture.h"
#include "tests/conformance/mapped_reader.h"
#include "tests/conformance/safetensors.h"
#include "tests/conformance/stuck_disk_server.h"
#include "tests/support/scratch_folder.h"

namespace gpumemd {
namespace {

using namespace std::chrono_literals;

NamedBytes Model(int seed, std::size_t large = 1000) {
  return {{"z", RandomBytes(3, seed)}, {"none", {}}, {"a", RandomBytes(large, seed + 1)}};
}

class LoadTest : public BundleTest {
 protected:
  TestDaemonOptions daemon_options() const override { return {.model_roots = {root_.path()}}; }

  std::string Save(const NamedBytes& tensors) const {
    return root_.Write("model.safetensors", Safetensors(tensors));
  }
  void ExpectBundle(const NamedBytes& expected) const {
    const Bundle bundle = Must(client().Open("x"));
    EXPECT_EQ(bundle.tensors().size(), expected.size());
    for (const auto& [name, bytes] : expected) {
      const Tensor tensor = Must(bundle.Find(name));
      EXPECT_TRUE(SameBytes(Must(tensor.Download()), bytes)) << name;
      EXPECT_EQ(tensor.layout.offset_bytes() % 256, 0) << name;
    }
  }

  const ScratchFolder root_;
};

TEST_F(LoadTest, UnchangedFilesKeepTheirVersionAndChangedOnesGetANewOne) {
  Save(Model(1));
  const LoadResult first = Must(client().Load("x", "model.safetensors"));
  EXPECT_FALSE(first.reused);
  EXPECT_EQ(first.bundle.source_path, "model.safetensors");
  const LoadResult again = Must(ConnectTcp().Load("x", "model.safetensors"));
  EXPECT_TRUE(again.reused);
  EXPECT_EQ(again.bundle.version, first.bundle.version);
  EXPECT_FALSE(Must(client().Load("x", "model.safetensors", {.force = true})).reused);
  Save(Model(2));
  EXPECT_FALSE(Must(client().Load("x", "model.safetensors")).reused);
  ExpectBundle(Model(2));
}

TEST_F(LoadTest, OfSimultaneousLoadsOneReads) {
  const std::string path = Save(Model(1, 16 * kMiB));
  std::vector<std::future<LoadResult>> loads(4);
  for (auto& load : loads) {
    load =
        std::async(std::launch::async, [&, own = Connect()] { return Must(own.Load("x", path)); });
  }
  int reads = 0;
  for (auto& load : loads) reads += load.get().reused ? 0 : 1;
  EXPECT_EQ(reads, 1);
}

TEST_F(LoadTest, FilesOutsideTheRootsMustBeUploadedAndThenLieAlike) {
  const ScratchFolder elsewhere;
  const std::string path = elsewhere.Write("next.safetensors", Safetensors(Model(5)));
  ASSERT_OK(client().Load("x", Save(Model(1)), {mappable_device()}));
  const BundleMapping mapping = Must(Must(client().Open("x")).Map());
  EXPECT_FAILS(kPermissionDenied, "root", client().Load("x", path));
  ASSERT_OK(client().Load("x", path, {.device = mappable_device(), .upload = true}));
  ASSERT_OK(mapping.Remap(Must(client().Open("x"))));
  EXPECT_TRUE(SameBytes(MappedReader().Read(Must(mapping.Find("a")), 1000), RandomBytes(1000, 6)));
}

TEST_F(LoadTest, ALoadOfAPausedDaemonFailsOrCanBeStopped) {
  const std::string path = Save(Model(1));
  const Client impatient = Connect({.timeout = 500ms});
  PauseDaemon();
  std::stop_source stop;
  auto patient = std::async(std::launch::async,
                            [&] { return client().Load("x", path, {.stop = stop.get_token()}); });
  EXPECT_FAILS(kTimeout, "did not answer", impatient.Load("x", path));
  stop.request_stop();
  EXPECT_FAILS(kCancelled, "stopped", patient.get());
  ResumeDaemon();
  ASSERT_OK(client().Load("x", path));
  ASSERT_OK(impatient.Load("x", path));
  ExpectBundle(Model(1));
}

TEST(StuckLoadTest, TimesOutAndNamesTheDiskButNotWhileItWaitsForItsTurn) {
  const StuckDiskServer server(/*waiting_time=*/700ms);
  const Client client = Must(Client::Connect(server.address(), {.timeout = 500ms}));
  EXPECT_FAILS(kTimeout, "at 5 of 9 bytes: the daemon gets nothing from \"model\"",
               client.Load("x", "model"));
}

// The parameter is the way that the bytes take.
class AnyLoadTest : public LoadTest, public testing::WithParamInterface<std::string> {
 protected:
  absl::StatusOr<LoadResult> Load(const std::string& path, LoadOptions options = {}) const {
    options.upload = GetParam() != "daemon";
    return (GetParam() == "tcp" ? ConnectTcp() : client()).Load("x", path, options);
  }
};

INSTANTIATE_TEST_SUITE_P(, AnyLoadTest, testing::Values("daemon", "local", "tcp"),
                         [](const auto& info) { return info.param; });

TEST_P(AnyLoadTest, PublishesTensorsAndMetadataAndReportsProgress) {
  const NamedBytes model = Model(1, (20 * kMiB) + 5);
  std::vector<std::uint64_t> done;
  std::uint64_t total = 0;
  const Progress note = [&](std::uint64_t so_far, std::uint64_t all) {
    done.push_back(so_far);
    total = all;
  };
  const LoadResult result =
      Must(Load(Save(model), {.metadata = {{"note", "mine"}}, .progress = note}));
  ExpectBundle(model);
  EXPECT_EQ(result.bundle.tensor_count, 3);
  EXPECT_EQ(Must(client().Open("x")).metadata(), (Metadata{{"format", "pt"}, {"note", "mine"}}));
  ASSERT_FALSE(done.empty());
  EXPECT_TRUE(std::ranges::is_sorted(done));
  EXPECT_EQ(done.back(), total);
  EXPECT_GT(total, 20 * kMiB);
}

TEST_P(AnyLoadTest, AFolderOfShardsGoesToTheChosenDevice) {
  root_.Write("m/1.safetensors", Safetensors({{"a", Filled(5, 1)}}));
  root_.Write("m/2.safetensors", Safetensors({{"b", Filled(7, 2)}}));
  root_.Write("m/model.safetensors.index.json",
              R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})");
  EXPECT_TRUE(Must(Load(root_.PathOf("m"), {"cpu"})).bundle.resident_bytes.contains("cpu:0"));
  ExpectBundle({{"a", Filled(5, 1)}, {"b", Filled(7, 2)}});
}

TEST_P(AnyLoadTest, AFileThatChangesAndKeepsItsSizeAndTimeIsNoticed) {
  const std::string path = Save(Model(1));
  const auto time = std::filesystem::last_write_time(path);
  ASSERT_OK(Load(path));
  std::filesystem::last_write_time(Save(Model(2)), time);
  EXPECT_FALSE(Must(Load(path)).reused);
  ExpectBundle(Model(2));
}

TEST_P(AnyLoadTest, AFileMayHoldNoTensors) {
  ASSERT_OK(Load(Save({})));
  EXPECT_TRUE(Must(Must(client().Open("x")).Map()).tensors().empty());
}

TEST_P(AnyLoadTest, AFailureLeavesTheNameAndTheMemoryAsTheyWere) {
  const BundleInfo first = Must(Load(Save(Model(1)), {.expected_version = kAbsent})).bundle;
  const std::uint64_t used = usage().used_bytes;
  const std::string whole = Safetensors(Model(2));
  const std::string good = root_.Write("good.safetensors", whole);
  const std::string cut = root_.Write("cut.safetensors", whole.substr(0, whole.size() - 1));
  std::stop_source stop;
  stop.request_stop();

  EXPECT_FAILS(kUnknownFile, "absent", Load(root_.PathOf("absent")));
  EXPECT_FAILS(kBadFile, "cut.safetensors", Load(cut));
  EXPECT_FAILS(kUnknownDevice, "cuda:9", Load(good, {"cuda:9"}));
  EXPECT_FAILS(kVersionMismatch, std::to_string(first.version),
               Load(good, {.expected_version = kAbsent}));
  EXPECT_FAILS(kInvalidArgument, "UTF-8", Load(good, {.metadata = {{"key", "\xff"}}}));
  EXPECT_FAILS(kCancelled, "stopped", Load(good, {.stop = stop.get_token()}));
  EXPECT_EQ(Must(client().DescribeBundle("x")).bundle.version, first.version);
  EXPECT_TRUE(Eventually([&] { return usage().used_bytes == used; }));
}

TEST_F(LoadTest, AnUploadThatIsStoppedOnItsWayPublishesNothing) {
  const std::string path = Save(Model(1, 32 * kMiB));
  for (const Client& loader : {client(), ConnectTcp()}) {
    std::stop_source stop;
    const Progress stop_at_once = [&stop](std::uint64_t, std::uint64_t) { stop.request_stop(); };
    EXPECT_FAILS(kCancelled, "stopped",
                 loader.Load("x", path,
                             {.upload = true, .progress = stop_at_once, .stop = stop.get_token()}));
    EXPECT_TRUE(Eventually([&] { return usage().used_bytes == 0; }));
  }
  EXPECT_TRUE(Must(client().List()).empty());
}

}  // namespace
}  // namespace gpumemd
