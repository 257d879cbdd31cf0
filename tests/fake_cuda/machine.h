// The state of the fake CUDA driver, and the rules that it enforces.
//
// Work runs late, on a thread of its own and in a random order between streams, and its addresses
// are checked again then. Device addresses cannot be dereferenced. Whatever a real driver would
// only leave undefined ends the process with kMisuseStatus.

#pragma once

#include <cuda.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/unique_fd.h"
#include "tests/fake_cuda/control.h"

// The driver's opaque types.
struct CUctx_st {
  int device = 0;
  int references = 0;
};

struct CUfunc_st {
  CUmodule module;
  std::string name;
};

struct CUmod_st {
  CUcontext context;
  std::deque<CUfunc_st> functions;
};

struct CUstream_st {
  struct Work {
    int memset_value;
    std::function<void()> run;
  };

  CUcontext context;
  std::deque<Work> queue;
  std::uint64_t queued = 0;
  std::uint64_t finished = 0;
};

struct CUevent_st {
  CUcontext context;
  CUstream stream = nullptr;
  std::uint64_t position = 0;
};

namespace fake_cuda {

void Require(bool condition, std::string_view what_is_wrong);

// Memory on a device: a memfd, mapped where the driver's user never sees it.
struct Physical {
  Physical(int device, gpumemd::UniqueFd file, std::size_t size, bool imported);
  Physical(const Physical&) = delete;
  Physical& operator=(const Physical&) = delete;
  ~Physical();

  int device;
  gpumemd::UniqueFd file;
  std::size_t size;
  bool imported;
  bool exportable = false;
  std::byte* data;
};

struct Reservation {
  std::size_t size;
  std::shared_ptr<Physical> mapped;
  std::map<int, CUmemAccess_flags> access;  // By device.
};

// All is guarded by `mutex`, which every driver call holds.
struct Machine {
  static Machine& Get();

  static CUcontext Current();
  static std::vector<CUcontext>& ContextStack();
  // The stream, which must be alive and belong to the current context.
  CUstream_st& Use(CUstream stream);
  // Where `size` bytes at `address` really are, if `device` may use them so. `owner` gets the
  // device that they are on, or -1 for the host.
  std::byte* Translate(CUdeviceptr address, std::size_t size, int device, bool write,
                       int* owner = nullptr);
  void Enqueue(CUstream_st& stream, CUstream_st::Work work);
  // Releases `mutex` while it waits.
  void Drain(const std::function<bool(const CUstream_st&)>& which);
  std::uint64_t BytesOn(int device) const;
  // Memory goes before events and streams, and all of them before their context.
  void RequireNoMemory(CUcontext context, std::string_view when) const;

  Control& control;
  std::mutex mutex;
  std::condition_variable_any changed;
  bool initialised = false;
  std::array<CUctx_st, kMaxDevices> contexts;
  std::map<CUstream, std::unique_ptr<CUstream_st>> streams;
  std::map<CUevent, std::unique_ptr<CUevent_st>> events;
  std::map<CUmodule, std::unique_ptr<CUmod_st>> modules;
  std::set<const Physical*> physicals;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> handles;
  CUmemGenericAllocationHandle last_handle = 0;
  std::map<CUdeviceptr, Reservation> reservations;
  std::map<CUdeviceptr, std::pair<std::size_t, CUcontext>> registered;

 private:
  Machine();
  void RunWork();
  void RequireNothingLeft();
};

}  // namespace fake_cuda
