#include "server/device/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <array>

namespace gpumemd::server {

void WriteLog(Level level, std::string_view message) {
  // Never destroyed: threads may log while the process ends.
  static auto& logger =
      *new spdlog::logger("gpumemd", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  constexpr std::array kLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  logger.log(kLevels.at(static_cast<std::size_t>(level)),
             spdlog::string_view_t(message.data(), message.size()));
}

}  // namespace gpumemd::server
