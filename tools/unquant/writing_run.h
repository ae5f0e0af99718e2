// What the commands that write a checkpoint have in common.
#pragma once

#include "commands.h"
#include "commands/convert.h"
#include "terminal.h"

namespace unquant::cli {

class WritingRun : public CommandRun {
 public:
  using CommandRun::CommandRun;

  std::string report(double seconds) const final;
  void write_json(JsonWriter& json) const final;

 protected:
  /// The settings' options, with the two paths.
  ConvertOptions options() const;

  /// A row of the table of tensors, unless there are none.
  static void add_row(Table& table, const char* action, const TensorCount& tally,
                      const std::string& detail);

  /// The tensors and bytes of each format.
  static void write_counts(JsonWriter& json, std::string_view key,
                           const std::map<std::string, TensorCount>& by_format);

  /// The first `most` of the names, or all of them under -v.
  std::string some_of(std::span<const std::string> names, size_t most) const;

  /// The table, with what was left out and skipped.
  std::string finish_table(Table table) const;

  /// What the adapters have done.
  void write_merge(JsonWriter& json) const;
  std::string merge_text() const;

  virtual const ConvertReport& delivery() const = 0;

  /// What became of the tensors.
  virtual std::string tensors_text() const = 0;
  virtual void write_tensors(JsonWriter& json) const = 0;

 private:
  std::string destination() const;
  std::string files_text() const;
  std::string outcome_text(double seconds) const;
  std::string verdict(const std::string& shards) const;
  void advise_on_continuing() const;
};

}  // namespace unquant::cli
