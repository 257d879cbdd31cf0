#pragma once

#include "client/core/export.h"

namespace gpumemd::internal {

class Connection;

// Makes the core's Export calls on `connection`, which must outlive the result.
core::Exporter ExporterFor(Connection& connection);

}  // namespace gpumemd::internal
