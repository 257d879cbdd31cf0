#include "client/python/extension/native.h"

#include <cxxabi.h>
#include <unistd.h>

#include <utility>

namespace gpumemd::python {
namespace {

// An interpreter that exits ends each daemon thread that asks for the GIL, by unwinding its stack.
// That would abort the process in a destructor, so the thread stays where it is instead.
void UnlessExiting(const std::function<void()>& body) {
  try {
    body();
  } catch (const abi::__forced_unwind&) {
    while (true) ::pause();
  }
}

}  // namespace

void NativeCall::Run(const std::function<gpumemd_error*()>& body) {
  thread_ = PyEval_SaveThread();
  const std::unique_ptr<gpumemd_error, decltype(&gpumemd_error_free)> error(body(),
                                                                            gpumemd_error_free);
  UnlessExiting([this] { PyEval_RestoreThread(thread_); });
  if (raised_) std::rethrow_exception(std::exchange(raised_, nullptr));
  if (!error) return;
  const char* message = gpumemd_error_message(error.get());
  const nb::object text = nb::steal(PyUnicode_DecodeFSDefault(message));
  const nb::object exception = nb::module_::import_("gpumemd._errors")
                                   .attr("error_for")(gpumemd_error_reason(error.get()), text);
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

bool NativeCall::CallBack(const std::function<void()>& body) {
  UnlessExiting([&] {
    PyEval_RestoreThread(thread_);
    try {
      body();
    } catch (const std::exception&) {
      raised_ = std::current_exception();
    }
    thread_ = PyEval_SaveThread();
  });
  return !raised_;
}

}  // namespace gpumemd::python

NB_MODULE(_core, module) {
  namespace nb = nanobind;
  namespace python = gpumemd::python;
  nb::set_leak_warnings(false);  // Mappings and a forked child's sessions are left on purpose.
  python::BindSession(module);
  python::BindMapping(module);
  python::BindCheckpoint(module);
  python::BindDlpack(module);

  module.def("blank_bytes", [](Py_ssize_t size) {
    const nb::object blank = nb::steal(PyBytes_FromStringAndSize(nullptr, size));
    if (!blank.is_valid()) throw nb::python_error();
    return blank;
  });
}
