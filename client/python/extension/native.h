// What the parts of the extension `gpumemd._core` share. It is the C interface of client/core, and
// DLPack; _core.pyi describes it.

#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "gpumemd/core.h"

namespace gpumemd::python {

namespace nb = nanobind;

struct Session {
  std::shared_ptr<gpumemd_session> core;
};

struct Checkpoint {
  std::shared_ptr<gpumemd_checkpoint> core;
};

// The fields of a gpumemd_tensor.
using TensorTuple = std::tuple<std::string, std::optional<std::string>, int,
                               std::vector<std::int64_t>, std::vector<std::int64_t>, std::uint64_t>;

// One call of the core, during which other Python threads run.
class NativeCall {
 public:
  // Raises what a callback raised, or else the error that `body` returns.
  void Run(const std::function<gpumemd_error*()>& body);
  // For the core's callbacks: runs `body` with the GIL. False if that raised.
  bool CallBack(const std::function<void()>& body);

 private:
  PyThreadState* thread_ = nullptr;
  std::exception_ptr raised_;
};

inline void RunNative(const std::function<gpumemd_error*()>& body) { NativeCall().Run(body); }

// Runs Python's signal handlers, and throws what they raise. Needs the GIL.
inline void HandleSignals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Python passes addresses as numbers.
inline void* PointerAt(std::uintptr_t address) { return std::bit_cast<void*>(address); }

void BindSession(nb::module_& module);
void BindMapping(nb::module_& module);
void BindCheckpoint(nb::module_& module);
void BindDlpack(nb::module_& module);

}  // namespace gpumemd::python
