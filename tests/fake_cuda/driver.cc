// The entry points of the fake libcuda.so.1. Each is named as in cuda.h, without the "cu".

#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "common/cuda/driver.h"
#include "tests/fake_cuda/capture.h"
#include "tests/fake_cuda/kernels.h"
#include "tests/fake_cuda/machine.h"

namespace fake_cuda {
namespace {

constexpr std::size_t kGranularity = std::size_t{2} << 20;
constexpr std::size_t kPageBytes = 4096;
constexpr CUresult kOk = CUDA_SUCCESS;

Machine& M() { return Machine::Get(); }

template <typename T>
CUresult Give(T* out, std::type_identity_t<T> value) {
  *out = value;
  return kOk;
}

bool IsIn(int mask, CUdevice device) { return (mask >> device & 1) != 0; }

int DriverVersion() {
  const int version = M().control.driver_version;
  return version != 0 ? version : CUDA_VERSION;
}

CUresult Init(unsigned /*flags*/) {
  M().initialised = true;
  if (M().control.device_count == 0) return CUDA_ERROR_NO_DEVICE;
  return static_cast<CUresult>(M().control.init_error.load());
}

CUresult DriverGetVersion(int* version) { return Give(version, DriverVersion()); }

CUresult GetErrorName(CUresult error, const char** name) {
  static const std::map<int, const char*> names = {{1, "CUDA_ERROR_INVALID_VALUE"},
                                                   {2, "CUDA_ERROR_OUT_OF_MEMORY"},
                                                   {100, "CUDA_ERROR_NO_DEVICE"},
                                                   {700, "CUDA_ERROR_ILLEGAL_ADDRESS"}};
  return names.contains(error) ? Give(name, names.at(error)) : CUDA_ERROR_INVALID_VALUE;
}

CUresult GetErrorString(CUresult /*error*/, const char** text) { return Give(text, "fake"); }

CUresult DeviceGetCount(int* count) { return Give(count, M().control.device_count); }

CUresult DeviceGet(CUdevice* device, int ordinal) {
  return ordinal < M().control.device_count ? Give(device, ordinal) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult DeviceGetName(char* name, int size, CUdevice device) {
  if (IsIn(M().control.lost_mask, device)) return CUDA_ERROR_UNKNOWN;
  std::strncpy(name, IsIn(M().control.mig_mask, device) ? "Fake GPU MIG 1g.10gb" : "Fake GPU",
               size);
  return kOk;
}

CUresult DeviceGetUuid(CUuuid* uuid, CUdevice device) {
  std::memset(uuid->bytes, 0xA0 + device, sizeof uuid->bytes);
  return kOk;
}

// A figure that the test has not set is the number of its attribute, so that the test can tell that
// the right one was asked.
CUresult DeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const Control& control = M().control;
  const int capability = control.compute_capability;
  switch (static_cast<int>(attribute)) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return Give(value, capability != 0 ? capability / 10 : attribute);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return Give(value, capability != 0 ? capability % 10 : attribute);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
      return Give(value, IsIn(control.exclusive_mask, device) ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS
                                                              : CU_COMPUTEMODE_DEFAULT);
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return Give(value, IsIn(control.no_rdma_mask, device) ? 0 : 1);
    case gpumemd::cuda::kMpsEnabledAttribute:
      if (DriverVersion() < 12030) return CUDA_ERROR_INVALID_VALUE;
      return Give(value, IsIn(control.mps_mask, device) ? 1 : 0);
    default:
      return Give(value, attribute);
  }
}

CUresult DeviceTotalMem(std::size_t* bytes, CUdevice /*device*/) {
  return Give(bytes, kDeviceBytes);
}

CUresult DeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return Give(can, device + peer == 1 ? 1 : 0);
}

CUresult DevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  Control& control = M().control;
  if (IsIn(control.full_mask, device)) return CUDA_ERROR_OUT_OF_MEMORY;
  if (int owner = 0;
      IsIn(control.exclusive_mask & ~control.mps_mask, device) &&
      !control.exclusive_owners.at(device).compare_exchange_strong(owner, ::getpid()) &&
      owner != ::getpid()) {
    return CUDA_ERROR_DEVICE_UNAVAILABLE;
  }
  control.context_mask |= 1U << device;
  ++M().contexts.at(device).references;
  return Give(context, &M().contexts.at(device));
}

CUresult DevicePrimaryCtxRelease(CUdevice device) {
  CUcontext context = &M().contexts.at(device);
  Require(context->references > 0, "a context is released twice");
  if (--context->references > 0) return kOk;
  M().control.exclusive_owners.at(device) = 0;
  M().RequireNoMemory(context, "when its context is released");
  const auto belongs = [context](const auto& entry) { return entry.second->context == context; };
  Require(std::ranges::none_of(M().streams, belongs), "a stream outlives its context");
  Require(std::ranges::none_of(M().events, belongs), "an event outlives its context");
  Require(std::ranges::none_of(M().modules, belongs), "a module outlives its context");
  return kOk;
}

CUresult DevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return Give(active, M().contexts.at(device).references > 0 ? 1 : 0);
}

CUresult CtxPushCurrent(CUcontext context) {
  Require(context->references > 0, "a released context is made current");
  Machine::ContextStack().push_back(context);
  return kOk;
}

CUresult CtxPopCurrent(CUcontext* context) {
  *context = Machine::Current();
  Machine::ContextStack().pop_back();
  return kOk;
}

CUresult CtxGetCurrent(CUcontext* context) {
  return Give(context, Machine::ContextStack().empty() ? nullptr : Machine::Current());
}

void DrainContext() {
  M().Drain([](const CUstream_st& stream) { return stream.context == Machine::Current(); });
}

CUresult CtxSynchronize() {
  if (const CUresult error = Capture::Get().Forbid(); error != kOk) return error;
  DrainContext();
  return kOk;
}

CUresult MemGetInfo(std::size_t* free, std::size_t* total) {
  *total = kDeviceBytes;
  return Give(free, kDeviceBytes - M().BytesOn(Machine::Current()->device));
}

CUresult MemGetAllocationGranularity(std::size_t* size, const CUmemAllocationProp* /*properties*/,
                                     CUmemAllocationGranularity_flags /*flags*/) {
  return Give(size, kGranularity);
}

CUresult AddHandle(CUmemGenericAllocationHandle* handle, std::shared_ptr<Physical> memory) {
  M().handles[++M().last_handle] = std::move(memory);
  return Give(handle, M().last_handle);
}

const std::shared_ptr<Physical>& Memory(CUmemGenericAllocationHandle handle) {
  Require(M().handles.contains(handle), "a memory handle is used that does not exist");
  return M().handles[handle];
}

// The file has one byte more for each device before its own, which tells an importer the device.
CUresult MemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                   const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  const int device = properties->location.id;
  Require(size > 0 && size % kGranularity == 0, "a size is not a multiple of the granularity");
  Require(M().contexts.at(device).references > 0, "memory is made on a device without a context");
  if (size > kDeviceBytes - M().BytesOn(device)) return CUDA_ERROR_OUT_OF_MEMORY;
  if (properties->allocFlags.gpuDirectRDMACapable != 0) {
    if (IsIn(M().control.no_rdma_mask, device)) return CUDA_ERROR_INVALID_DEVICE;
    M().control.rdma_mask |= 1 << device;
  }
  gpumemd::UniqueFd file(::memfd_create("fake-cuda", MFD_CLOEXEC));
  Require(::ftruncate(file.get(), static_cast<off_t>(size + device)) == 0, "no memfd can be made");
  auto memory = std::make_shared<Physical>(device, std::move(file), size, /*imported=*/false);
  memory->exportable = properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  std::memset(memory->data, 0xCD, size);
  ++M().control.allocations;
  return AddHandle(handle, std::move(memory));
}

CUresult MemRelease(CUmemGenericAllocationHandle handle) {
  Require(M().handles.erase(handle) == 1, "a memory handle is released twice");
  return kOk;
}

CUresult MemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                    CUmemAllocationHandleType /*type*/,
                                    unsigned long long /*flags*/) {
  if (!Memory(handle)->exportable) return CUDA_ERROR_INVALID_VALUE;
  return Give(static_cast<int*>(out), ::dup(Memory(handle)->file.get()));
}

CUresult MemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                      CUmemAllocationHandleType /*type*/) {
  gpumemd::UniqueFd file(::dup(static_cast<int>(std::bit_cast<std::intptr_t>(descriptor))));
  struct stat info{};
  if (::fstat(file.get(), &info) != 0) return CUDA_ERROR_INVALID_VALUE;
  const int device = static_cast<int>(info.st_size % kGranularity);
  return AddHandle(handle,
                   std::make_shared<Physical>(device, std::move(file), info.st_size - device,
                                              /*imported=*/true));
}

CUresult MemAddressReserve(CUdeviceptr* address, std::size_t size, std::size_t /*alignment*/,
                           CUdeviceptr /*wish*/, unsigned long long /*flags*/) {
  void* range =
      ::mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  M().reservations[std::bit_cast<CUdeviceptr>(range)] = {size};
  return Give(address, std::bit_cast<CUdeviceptr>(range));
}

Reservation& Reserved(CUdeviceptr address, std::size_t size, bool mapped) {
  const auto found = M().reservations.find(address);
  Require(found != M().reservations.end() && found->second.size == size,
          "an address range is used that was not reserved");
  Require((found->second.mapped != nullptr) == mapped, "a range is mapped twice, or not at all");
  return found->second;
}

CUresult MemAddressFree(CUdeviceptr address, std::size_t size) {
  Reserved(address, size, /*mapped=*/false);
  M().reservations.erase(address);
  ::munmap(std::bit_cast<void*>(address), size);
  return kOk;
}

CUresult MemMap(CUdeviceptr address, std::size_t size, std::size_t offset,
                CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  if (offset != 0 || size != Memory(handle)->size) return CUDA_ERROR_NOT_SUPPORTED;
  Reserved(address, size, /*mapped=*/false).mapped = Memory(handle);
  return kOk;
}

CUresult MemUnmap(CUdeviceptr address, std::size_t size) {
  Reserved(address, size, /*mapped=*/true) = {size};
  return kOk;
}

CUresult MemSetAccess(CUdeviceptr address, std::size_t size, const CUmemAccessDesc* access,
                      std::size_t count) {
  Reservation& range = Reserved(address, size, /*mapped=*/true);
  for (const CUmemAccessDesc& entry : std::span(access, count)) {
    const int device = entry.location.id;
    Require(device == range.mapped->device || device + range.mapped->device == 1,
            "access is granted to a device that is no peer");
    range.access[device] = entry.flags;
  }
  return kOk;
}

CUresult MemHostRegister(void* data, std::size_t size, unsigned flags) {
  Require((flags & CU_MEMHOSTREGISTER_PORTABLE) != 0 || size == kPageBytes,
          "memory for transfers is pinned for one context only");
  if (const CUresult error = Capture::Get().ForbidUnlessRelaxed(); error != kOk) return error;
  M().registered[std::bit_cast<CUdeviceptr>(data)] = {size, Machine::Current()};
  return kOk;
}

CUresult MemHostGetDevicePointer(CUdeviceptr* address, void* data, unsigned /*flags*/) {
  return Give(address, std::bit_cast<CUdeviceptr>(data));
}

CUresult MemHostUnregister(void* data) {
  const auto pinned = M().registered.extract(std::bit_cast<CUdeviceptr>(data));
  Require(pinned && pinned.mapped().second == Machine::Current(), "memory is unpinned wrongly");
  // The real driver waits for any size. Held streams would then stop a daemon's frees.
  if (pinned.mapped().first == kPageBytes) DrainContext();
  return kOk;
}

// At once, and to any host memory.
CUresult CopyOnLegacyStream(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  const auto reach = [size](CUdeviceptr address, bool write) {
    const auto next = M().reservations.upper_bound(address);
    const bool on_gpu = next != M().reservations.begin() &&
                        address - std::prev(next)->first < std::prev(next)->second.size;
    return on_gpu ? M().Translate(address, size, Machine::Current()->device, write)
                  : std::bit_cast<std::byte*>(address);
  };
  std::memcpy(reach(to, true), reach(from, false), size);
  return kOk;
}

CUresult MemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  if (stream == nullptr) return CopyOnLegacyStream(to, from, size);
  const int device = M().Use(stream).context->device;
  Require(size > 0, "an empty copy reaches the driver");
  Require(to + size <= from || from + size <= to, "a copy's ranges overlap");
  int to_device = 0;
  int from_device = 0;
  M().Translate(to, size, device, true, &to_device);
  M().Translate(from, size, device, false, &from_device);
  if (to_device != from_device && std::min(to_device, from_device) >= 0) ++M().control.peer_copies;
  M().Enqueue(*stream, {Control::kNothing, [=] {
                          std::memcpy(M().Translate(to, size, device, true),
                                      M().Translate(from, size, device, false), size);
                        }});
  return kOk;
}

// Only as the daemon uses it: from the host, with no gaps between the rows.
CUresult Memcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
  const std::size_t width = copy->WidthInBytes;
  Require(copy->srcMemoryType == CU_MEMORYTYPE_HOST &&
              copy->dstMemoryType == CU_MEMORYTYPE_DEVICE && copy->srcPitch == width &&
              copy->dstPitch == width,
          "a 2D copy is not one that the fake driver knows");
  return MemcpyAsync(copy->dstDevice, reinterpret_cast<CUdeviceptr>(copy->srcHost),
                     width * copy->Height, stream);
}

template <typename T>
CUresult Memset(CUdeviceptr to, T value, std::size_t count, CUstream stream) {
  const int device = M().Use(stream).context->device;
  Require(count > 0 && to % sizeof(T) == 0, "a memset is empty or misaligned");
  M().Translate(to, count * sizeof(T), device, true);
  M().Enqueue(*stream, {static_cast<int>(value), [=] {
                          std::byte* data = M().Translate(to, count * sizeof(T), device, true);
                          std::fill_n(reinterpret_cast<T*>(data), count, value);
                        }});
  return kOk;
}
constexpr auto MemsetD8Async = Memset<unsigned char>;
constexpr auto MemsetD16Async = Memset<unsigned short>;
constexpr auto MemsetD32Async = Memset<unsigned>;

template <typename T>
CUresult Create(T** out, std::map<T*, std::unique_ptr<T>>& living) {
  auto made = std::make_unique<T>(T{Machine::Current()});
  *out = made.get();
  living[*out] = std::move(made);
  return kOk;
}

template <typename T>
CUresult Destroy(T* object, std::map<T*, std::unique_ptr<T>>& living) {
  Require(living.contains(object) && object->context == Machine::Current(),
          "a stream or event is destroyed twice, or with the wrong context current");
  M().RequireNoMemory(object->context, "when a stream or event is destroyed");
  living.erase(object);
  return kOk;
}

CUresult StreamCreate(CUstream* stream, unsigned /*flags*/) { return Create(stream, M().streams); }
CUresult EventCreate(CUevent* event, unsigned /*flags*/) { return Create(event, M().events); }
CUresult EventDestroy(CUevent event) { return Destroy(event, M().events); }

CUresult StreamDestroy(CUstream stream) {
  Require(M().Use(stream).queue.empty() || M().control.sticky_error != 0,
          "a stream is destroyed with work queued");
  return Destroy(stream, M().streams);
}

CUresult StreamSynchronize(CUstream stream) {
  if (stream == nullptr) return kOk;
  M().Drain([&used = M().Use(stream)](const CUstream_st& other) { return &other == &used; });
  return kOk;
}

CUresult StreamWriteValue32(CUstream stream, CUdeviceptr to, cuuint32_t value, unsigned /*flags*/) {
  const int device = M().Use(stream).context->device;
  M().Enqueue(*stream, {Control::kNothing, [=] {
                          std::byte* word = M().Translate(to, sizeof value, device, true);
                          std::atomic_ref(*reinterpret_cast<cuuint32_t*>(word)) = value;
                        }});
  return kOk;
}

CUresult EventRecord(CUevent event, CUstream stream) {
  Require(M().events.contains(event) && event->context == M().Use(stream).context,
          "an event is recorded outside its context");
  *event = {event->context, stream, stream->queued};
  return kOk;
}

CUresult EventQuery(CUevent event) {
  Require(M().events.contains(event) && event->stream != nullptr, "an unrecorded event is queried");
  return event->stream->finished >= event->position ? kOk : CUDA_ERROR_NOT_READY;
}

// The number after `directive`, without its dot; 0 if there is none.
int PtxNumber(std::string_view ptx, std::string_view directive) {
  const std::size_t start = ptx.find(directive);
  if (start == std::string_view::npos) return 0;
  std::string digits(ptx.substr(start + directive.size(), 4));
  std::erase(digits, '.');
  return std::stoi(digits);
}

CUresult CheckPtx(std::string_view ptx) {
  const int version = PtxNumber(ptx, "\n.version ");
  const int target = PtxNumber(ptx, "\n.target sm_");
  const int capability = M().control.compute_capability;
  if (version == 0 || target == 0) return CUDA_ERROR_INVALID_IMAGE;
  // CUDA 12.2 has PTX 8.2, and CUDA 13.0 has 9.0.
  if (version > (DriverVersion() / 1000 - 4) * 10 + DriverVersion() % 1000 / 10) {
    return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  }
  if (capability != 0 && target > capability) return CUDA_ERROR_INVALID_PTX;
  M().control.ptx_target = target;
  return kOk;
}

// A fatbin is taken to come from the toolkit of the headers, which no earlier major release reads.
CUresult ModuleLoadData(CUmodule* module, const void* image) {
  constexpr std::uint32_t kFatbinMagic = 0xBA55ED50;
  if (std::memcmp(image, &kFatbinMagic, sizeof kFatbinMagic) != 0) {
    if (const CUresult error = CheckPtx(static_cast<const char*>(image)); error != kOk) {
      return error;
    }
  } else if (DriverVersion() / 1000 < CUDA_VERSION / 1000) {
    return CUDA_ERROR_INVALID_IMAGE;
  }
  return Create(module, M().modules);
}

CUresult ModuleUnload(CUmodule module) {
  const auto is_busy = [](const auto& entry) {
    return entry.second->context == Machine::Current() && !entry.second->queue.empty();
  };
  Require(std::ranges::none_of(M().streams, is_busy) || M().control.sticky_error != 0,
          "a module is unloaded with work queued");
  Require(M().modules.contains(module) && module->context == Machine::Current(),
          "a module is unloaded twice, or with the wrong context current");
  M().modules.erase(module);
  return kOk;
}

CUresult ModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (!HasKernel(name)) return CUDA_ERROR_NOT_FOUND;
  return Give(function, &module->functions.emplace_back(CUfunc_st{module, name}));
}

CUresult LaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      CUstream stream, void** arguments, void** /*extra*/) {
  CUcontext context = M().Use(stream).context;
  Require(function->module->context == context, "a kernel is launched outside its context");
  Require(grid_y * grid_z * block_y * block_z == 1, "a launch has more than one dimension");
  if (grid_x == 0 || grid_x >> 31 != 0 || shared_bytes > 48 * 1024) return CUDA_ERROR_INVALID_VALUE;
  const Grid grid{context->device, grid_x, block_x, shared_bytes};
  M().Enqueue(*stream, {Control::kNothing, BindKernel(function->name, grid, *arguments)});
  return kOk;
}

// What a call should fail with, if anything. Calls that give something up never fail, so that the
// checks for leaks still hold after a failure.
CUresult InjectedError(std::string_view name) {
  Control& control = M().control;
  Require(M().initialised || name == "cuInit" || name.starts_with("cuGetError"),
          "cuInit is missing");
  for (const char* word : {"Release", "Destroy", "Free", "Unmap", "Unload", "Unregister", "Current",
                           "Error", "Capture"}) {
    if (name.find(word) != std::string_view::npos) return kOk;
  }
  const std::string_view failing = control.failing_function.data();
  const bool counts = control.calls_until_failure > 0 && (failing.empty() || name == failing);
  if (counts && --control.calls_until_failure == 0) {
    name.copy(control.failing_function.data(), control.failing_function.size() - 1);
    return static_cast<CUresult>(control.failing_error.load());
  }
  return name.starts_with("cuDevice") ? kOk : static_cast<CUresult>(control.sticky_error.load());
}

// Wraps a function in the lock and in error injection.
template <auto kFunction, typename Name, typename... Args>
CUresult Entry(Args... args) {
  const std::lock_guard lock(M().mutex);
  const CUresult error = InjectedError(Name()());
  return error == kOk ? kFunction(args...) : error;
}

}  // namespace
}  // namespace fake_cuda

// As in the real driver, this name stands for the oldest form, and an unknown function or version
// gives success and a null pointer.
#undef cuGetProcAddress
extern "C" CUresult cuGetProcAddress(const char* symbol, void** function, int version,
                                     cuuint64_t /*flags*/) {
  *function = nullptr;
#define FAKE_CUDA_OFFER(name, since)                                               \
  if (std::string_view(symbol) == "cu" #name && version == (since)) {              \
    using Name = decltype([] { return "cu" #name; });                              \
    const PFN_cu##name##_v##since entry = fake_cuda::Entry<fake_cuda::name, Name>; \
    *function = reinterpret_cast<void*>(entry);                                    \
  }
  GPUMEMD_CUDA_FUNCTIONS(FAKE_CUDA_OFFER)
  FAKE_CUDA_OFFER(StreamBeginCapture, 10010)
  FAKE_CUDA_OFFER(StreamEndCapture, 10000)
  return CUDA_SUCCESS;
}
