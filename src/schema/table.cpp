#include "schema/table.h"

#include <fmt/format.h>

#include <map>
#include <mutex>

namespace unquant {
namespace {

/// The rest of the line that starts with `start`. Bisection touches only a few pages of the table.
std::string_view table_line(std::string_view start) {
  for (std::string_view lines = schema_table; !lines.empty();) {
    const size_t end = lines.find('\n', lines.size() / 2);
    const size_t begin = lines.rfind('\n', end - 1) + 1;
    const std::string_view line = lines.substr(begin, end - begin);
    if (line.starts_with(start)) return line.substr(start.size());
    lines = start < line ? lines.substr(0, begin) : lines.substr(end + 1);
  }
  return {};
}

}  // namespace

const Json& schema_row(std::string_view kind, std::string_view name) {
  static std::mutex mutex;
  static std::map<const char*, Json> parsed;
  static const Json none;

  const std::string_view line = table_line(fmt::format("{} {} {{", kind, name));
  if (line.empty() || name.find(' ') != std::string_view::npos) return none;
  const std::lock_guard lock(mutex);
  Json& row = parsed[line.data()];
  if (row.is_null()) row = Json::parse_whole(fmt::format("{{{}", line));
  return row;
}

std::string_view schema_version(std::string_view library) {
  return schema_row("about", "table")[library].string();
}

bool is_tied_by_default(std::string_view model_type) {
  const Json& config = schema_row("config", schema_row("type", model_type)["config"].string());
  const auto kinds_and_default = config["fields"]["tie_word_embeddings"].items();
  return !kinds_and_default.empty() && kinds_and_default.back().boolean() == true;
}

bool ties_head(const Json& config) {
  return config["tie_word_embeddings"].boolean().value_or(
      is_tied_by_default(config["model_type"].string()));
}

std::string_view model_class_for(std::string_view auto_class, std::string_view model_type) {
  return schema_row("type", model_type)["classes"][auto_class].string();
}

}  // namespace unquant
