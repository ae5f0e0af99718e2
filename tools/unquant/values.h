// Reading the values of flags. Each throws std::invalid_argument, saying what would be right.
#pragma once

#include "settings.h"

namespace unquant::cli {

u64 read_count(std::string_view text);
u64 read_size(std::string_view text);
double read_tolerance(std::string_view text);
double read_strength(std::string_view text);
std::optional<DType> read_dtype(std::string_view text);
IoMethod read_io_method(std::string_view text);
OnOverflow read_on_overflow(std::string_view text);
ScaleMode read_scale_mode(std::string_view text);
Code read_code(std::string_view text);
BlockSize read_block_size(std::string_view text);
ScalePair read_scale_pair(std::string_view text);
RenameRule read_rename_rule(std::string_view text);
Share read_share(std::string_view text);
void read_device(std::string_view text, Resources& resources);
void read_assumption(std::string_view text, FormatOptions& formats);

}  // namespace unquant::cli
