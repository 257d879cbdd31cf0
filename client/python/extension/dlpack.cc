#include <nanobind/ndarray.h>

#include "client/python/extension/native.h"

namespace gpumemd::python {
namespace {

// Another library's tensor.
struct Imported {
  nb::ndarray<nb::ro> array;
  bool writable;
};

void Import(Imported* self, nb::handle capsule) {
  nb::ndarray<> writable;
  if (nb::try_cast(capsule, writable, /*convert=*/false)) {
    new (self) Imported{nb::ndarray<nb::ro>(writable), true};
  } else {
    new (self) Imported{nb::cast<nb::ndarray<nb::ro>>(capsule, /*convert=*/false), false};
  }
}

std::vector<std::int64_t> ShapeOf(const Imported& self) {
  return {self.array.shape_ptr(), self.array.shape_ptr() + self.array.ndim()};
}

std::vector<std::int64_t> StridesOf(const Imported& self) {
  std::vector<std::int64_t> strides(self.array.stride_ptr(),
                                    self.array.stride_ptr() + self.array.ndim());
  // CuPy 14 divides negative byte strides as if unsigned. Multiplying in 64 bits undoes that.
  const std::uint64_t width = self.array.itemsize();
  for (std::int64_t& stride : strides) {
    stride = static_cast<std::int64_t>(stride * width) / static_cast<std::int64_t>(width);
  }
  return strides;
}

nb::object Export(std::uintptr_t address, const std::vector<std::size_t>& shape,
                  const std::vector<std::int64_t>& strides, std::uint8_t code, std::uint8_t bits,
                  std::pair<int, int> device, bool writable, nb::handle owner) {
  const auto make = [&]<typename... Access>() -> nb::object {
    return nb::ndarray<nb::array_api, Access...>(PointerAt(address), shape.size(), shape.data(),
                                                 owner, strides.data(), {code, bits, 1},
                                                 device.first, device.second)
        .cast(nb::rv_policy::reference);
  };
  return writable ? make.operator()<>() : make.operator()<nb::ro>();
}

}  // namespace

void BindDlpack(nb::module_& module) {
  nb::class_<Imported>(module, "Imported")
      .def("__init__", Import)
      .def_prop_ro(
          "address",
          [](const Imported& self) { return std::bit_cast<std::uintptr_t>(self.array.data()); })
      .def_prop_ro("dtype",
                   [](const Imported& self) {
                     const auto [code, bits, lanes] = self.array.dtype();
                     return std::tuple(code, bits, lanes);
                   })
      .def_prop_ro("shape", ShapeOf)
      .def_prop_ro("strides", StridesOf)
      .def_ro("writable", &Imported::writable);
  module.def("export", Export);
}

}  // namespace gpumemd::python
