#include "server/log/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <array>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"

namespace gpumemd::server {
namespace {

struct Sink {
  spdlog::logger logger{"gpumemd", std::make_shared<spdlog::sinks::stderr_color_sink_mt>()};
  bool json = false;
};

Sink& TheSink() {
  static auto& sink = *new Sink;  // Never destroyed: threads may log while the process ends.
  return sink;
}

spdlog::level::level_enum ToSpdlog(Level level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  return kLevels.at(static_cast<std::size_t>(level));
}

std::string AsJson(std::string_view message) {
  return nlohmann::json(message).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string AsText(std::string_view message) {
  std::string text;
  for (const char c : message) {
    text += absl::ascii_iscntrl(c) ? fmt::format("\\x{:02x}", c) : std::string(1, c);
  }
  return text;
}

}  // namespace

void ConfigureLog(const LogOptions& options) {
  Sink& sink = TheSink();
  sink.logger.set_level(ToSpdlog(options.level));
  sink.json = options.json;
  if (options.json) {
    sink.logger.set_pattern(R"({"time":"%Y-%m-%dT%H:%M:%S.%fZ","level":"%l","message":%v})",
                            spdlog::pattern_time_type::utc);
  }
}

void WriteLog(Level level, std::string_view message) {
  Sink& sink = TheSink();
  if (!sink.logger.should_log(ToSpdlog(level))) return;
  const std::string line = sink.json ? AsJson(message) : AsText(message);
  sink.logger.log(ToSpdlog(level), spdlog::string_view_t(line.data(), line.size()));
}

}  // namespace gpumemd::server
