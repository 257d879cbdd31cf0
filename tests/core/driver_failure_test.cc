// Runs the engine's whole life again and again, each time with the next call of the driver failing.
// The fake driver ends the process on a leak, a use after free or a wrong order of teardown.

#include <filesystem>
#include <fstream>
#include <set>

#include "common/cuda/driver.h"
#include "server/operations/buffers.h"
#include "server/operations/bundles.h"
#include "server/operations/copies.h"
#include "server/operations/load.h"
#include "server/operations/move.h"
#include "server/operations/plans.h"
#include "server/operations/publish.h"
#include "server/operations/streams.h"
#include "server/persistence/record_descriptors.h"
#include "tests/fake_cuda/control.h"
#include "tests/support/actor.h"

namespace gpumemd::server {
namespace {

constexpr std::int64_t kSide = 64;

class DriverFailureTest : public testing::Test {
 protected:
  void SetUp() override {
    std::filesystem::create_directory(folder_);
    control_ = fake_cuda::MapControl(folder_ / "control", /*create=*/true);
    ::setenv(fake_cuda::kControlVariable, (folder_ / "control").c_str(), 1);
    ASSERT_OK(cuda::Driver::Load());

    const std::string header = fmt::format(
        R"({{"t":{{"dtype":"U8","shape":[{0}],"data_offsets":[0,{0}]}}}})", data_.size());
    const std::uint64_t length = header.size();
    std::ofstream file(folder_ / "m.safetensors");
    file.write(reinterpret_cast<const char*>(&length), sizeof length) << header;
    file.write(reinterpret_cast<const char*>(data_.data()), kSide * kSide);
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  // A read may fail, but one that succeeds after all else has is right.
  absl::Status Check(Caller& caller, const std::string& handle) const {
    RETURN_IF_ERROR(Synchronize(caller, {}));
    ASSIGN_OR_RETURN(const ByteVector found, Read(caller, {handle}));
    EXPECT_TRUE(SameBytes(found, data_));
    return absl::OkStatus();
  }

  absl::Status CheckBundle(Caller& caller, const std::string& name) const {
    ASSIGN_OR_RETURN(const OpenedBundle opened, Open(caller, {name}));
    return Check(caller, opened.buffers.at(0).handle);
  }

  // From a GPU to its peer, to one that is none, to pinned memory, and by a plan back to the first.
  absl::StatusOr<std::string> PassAround(Caller& caller) const {
    ASSIGN_OR_RETURN(BufferInfo last, Allocate(caller, data_.size(), "cuda:0"));
    RETURN_IF_ERROR(Memset(caller, {last.handle}, 1, 4, {}));
    RETURN_IF_ERROR(Write(caller, last.handle, data_));
    for (const std::string_view device : {"cuda:1", "cuda:2", "cpu:0"}) {
      ASSIGN_OR_RETURN(const BufferInfo next,
                       Allocate(caller, data_.size(), device, {.pinned = device == "cpu:0"}));
      ASSIGN_OR_RETURN(const CreatedStream stream, CreateStream(caller, device));
      RETURN_IF_ERROR(Copy(caller, next.handle, 0, {last.handle}, {stream.id}));
      ASSIGN_OR_RETURN(const std::string event, RecordEvent(caller, stream.id));
      RETURN_IF_ERROR(WaitEvent(caller, event, {}));
      RETURN_IF_ERROR(Check(caller, next.handle));
      last = next;
    }
    for (const char* device : {"cuda:2", "cuda:0"}) {  // Transposes twice.
      const std::vector<Mode> square = {{kSide, kSide}, {kSide, 1}};
      ASSIGN_OR_RETURN(const BufferInfo next, Allocate(caller, data_.size(), device));
      ASSIGN_OR_RETURN(
          const CreatedPlan plan,
          CreateCopyPlan(caller,
                         {{1, square, {device}}, {0, 1}, {1, square, {last.device}}, {1, 0}}));
      RETURN_IF_ERROR(RunCopyPlan(caller, {plan.id, {{next.handle}}, {{last.handle}}}));
      last = next;
    }
    RETURN_IF_ERROR(Check(caller, last.handle));
    return last.handle;
  }

  absl::Status UseBundles(Caller& caller, const std::string& handle) const {
    const TensorLayout layout = Must(TensorLayout::Make(Dtype::kU8, {kSide * kSide}));
    RETURN_IF_ERROR(
        Publish(caller, {.name = "x", .copy = true, .tensors = {{"t", handle, layout}}}));
    RETURN_IF_ERROR(CheckBundle(caller, "x"));
    const auto ignore = [](const LoadProgress&) { return absl::OkStatus(); };
    RETURN_IF_ERROR(Load(caller, {"x", "m.safetensors", {folder_}}, ignore));
    RETURN_IF_ERROR(Move(caller, {"x"}, "cpu", {}));
    RETURN_IF_ERROR(Move(caller, {"x"}, "", {}));
    RETURN_IF_ERROR(CheckBundle(caller, "x"));

    Engine& engine = caller.engine();
    ASSIGN_OR_RETURN(RecordDescriptors descriptors,
                     Pack(*Must(engine.bundles().Get(caller.KeyOf("x")))));
    ASSIGN_OR_RETURN(Bundle adopted,
                     Unpacker(engine.pools()).Unpack("default", "y", std::move(descriptors)));
    engine.bundles().Adopt(caller.KeyOf("y"), std::move(adopted));
    return CheckBundle(caller, "y");
  }

  absl::Status UseEverything(Engine& engine) const {
    Actor actor(engine);
    absl::Status status = [&]() -> absl::Status {
      RETURN_IF_ERROR(engine.pools().ListDevices());
      ASSIGN_OR_RETURN(const std::string handle, PassAround(actor.caller));
      return UseBundles(actor.caller, handle);
    }();
    // Whatever was published is whole.
    Actor reader(engine);
    for (const auto& bundle : engine.bundles().List("default")) {
      EXPECT_OK(status.ok() ? status : CheckBundle(reader.caller, bundle->info.name));
      EXPECT_OK(engine.bundles().Remove({"default", bundle->info.name}, {}));
    }
    for (const auto& lease : engine.leases().List()) engine.leases().End(lease, "of the test");
    return status;
  }

  const std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / fmt::format("gpumemd-failures-{}", ::getpid());
  const ByteVector data_ = RandomBytes(kSide * kSide);
  fake_cuda::Control* control_ = nullptr;
};

TEST_F(DriverFailureTest, EachDriverCallMayFail) {
  std::set<std::string> failed;
  const auto note_failure = [&] {
    if (control_->calls_until_failure.exchange(0) > 0) return false;
    failed.emplace(control_->failing_function.data());
    return true;
  };
  const auto start = []() -> absl::StatusOr<std::unique_ptr<Engine>> {
    ASSIGN_OR_RETURN(Backend backend,
                     OpenBackend({.choice = BackendChoice::kCuda, .cpu_bytes = kGiB}));
    return Engine::Create(std::move(backend), {.memory = {.pinned_bytes = kGiB}});
  };

  int calls = 0;
  const int devices = control_->device_count.exchange(1);  // Each starts as the first does.
  for (int skip = 0; true; ++skip, ++calls) {
    control_->FailOnce("", CUDA_ERROR_INVALID_VALUE, skip);
    const auto started = start();
    const bool pinned_before = failed.contains("cuMemHostRegister");
    if (!note_failure()) break;
    // A GPU serves without its kernels, without its completion flags, which it pins first, and
    // without the answers to some questions about it.
    const std::string_view function = control_->failing_function.data();
    const bool optional = function.starts_with("cuModule") || function == "cuDriverGetVersion" ||
                          function == "cuMemHostGetDevicePointer" ||
                          (function == "cuMemHostRegister" && !pinned_before);
    if (!function.starts_with("cuDeviceGet") || function == "cuDeviceGetCount") {
      EXPECT_EQ(started.ok(), optional) << function;
    }
    if (started.ok()) {
      EXPECT_EQ(Must((*started)->pools().ListDevices()).at(0).name, "Fake GPU") << function;
    }
  }
  control_->device_count = devices;

  // One engine lives through all other failures, and serves as before after each.
  std::unique_ptr<Engine> engine = Must(start());
#define GPUMEMD_NAME(name, ...) "cu" #name,
  for (const char* function : {GPUMEMD_CUDA_FUNCTIONS(GPUMEMD_NAME)}) {
    for (int skip = 0; !HasFailure(); ++skip, ++calls) {
      control_->FailOnce(function, CUDA_ERROR_INVALID_VALUE, skip);
      const absl::Status status = UseEverything(*engine);
      const bool injected = note_failure();
      SCOPED_TRACE(fmt::format("call {}, {}", skip, control_->failing_function.data()));
      EXPECT_TRUE(status.ok() || (injected && ReasonOf(status) != Reason::kUnknown)) << status;
      EXPECT_TRUE(Eventually([&] { return engine->GetUsage().reserved_bytes == 0; }));
      for (const DeviceInfo& device : Must(engine->pools().ListDevices())) {
        // Without the cache, the next round makes the same calls.
        for (const bool pinned : {false, device.is_cpu()}) {
          EXPECT_OK(Must(engine->pools().FindPool(device.id, pinned))->Reclaim(Uninterrupted));
        }
      }
      if (!injected) break;
    }
  }
  engine.reset();
  EXPECT_EQ(control_->device_bytes, 0);
  for (const char* function : {"cuMemCreate", "cuMemHostRegister", "cuLaunchKernel", "cuEventQuery",
                               "cuMemImportFromShareableHandle"}) {
    EXPECT_TRUE(failed.contains(function)) << function;
  }
  std::cout << calls << " calls of " << failed.size() << " functions were made to fail\n";
}

}  // namespace
}  // namespace gpumemd::server
