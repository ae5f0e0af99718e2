// What the command line asks for, checked and in the library's terms.
#pragma once

#include "commands/convert.h"
#include "formats/named_schemes.h"
#include "kernels/comparison.h"
#include "tensor/encoding.h"

namespace unquant::cli {

enum class Command : u8 { none, convert, validate, inspect, diff, quantize };

constexpr bool writes_checkpoint(Command command) {
  return command == Command::convert || command == Command::quantize;
}

struct Settings {
  Command command = Command::none;
  bool json = false;
  bool quiet = false;
  bool verbose = false;
  Policy policy;

  std::vector<std::string> paths;  ///< The positional arguments, in order.
  ConvertOptions options;          ///< The other commands use its `model`, `types` and `resources`.
  Tolerance tolerance;
  std::optional<Path> reference;  ///< Of `validate --against`, and of `quantize --like`.
  ScaleMode scales = ScaleMode::automatic;
  const NamedScheme* scheme = nullptr;
  std::vector<std::string> kept_dense;
  bool deep = false;
  bool release = false;
  bool list_tensors = false;
  bool list_modules = false;
  bool chart = false;
};

}  // namespace unquant::cli
