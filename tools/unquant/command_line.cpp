#include "command_line.h"

#include <CLI/CLI.hpp>

#include "base/build_id.h"
#include "definitions.h"
#include "kernels/cpu/cpu_decoder.h"
#include "kernels/cuda/runtime.h"
#include "log.h"
#include "manuals.h"
#include "storage/remote/url.h"
#include "suggestions.h"
#include "terminal.h"
#include "urls.h"
#include "values.h"

namespace unquant::cli {
namespace {

std::string version_text() {
  std::string gpu = "not built in";
  if (const std::string toolkit = cuda::toolkit_version(); !toolkit.empty()) {
    try {
      gpu = fmt::format("{}, cuda:0 is {}", toolkit, cuda::device_name(0));
    } catch (const cuda::Failure& failure) {
      gpu = fmt::format("{}, unavailable ({})", toolkit, failure.what());
    }
  }
  return fmt::format("unquant {}\nSIMD: {}\nCUDA: {}\nBuild: {}\n", UNQUANT_VERSION, simd_name(),
                     gpu, build_id());
}

std::string examples_text(std::span<const Example> examples) {
  std::string text = "Examples:\n";
  for (const Example& example : examples)
    text += fmt::format("  # {}\n  {}\n", example.purpose, example.line);
  return text;
}

std::string formats_text() {
  std::string text = "Formats:\n";
  for (const Family& family : families()) {
    if (!family.summary.empty()) text += fmt::format("  {:<20}{}\n", family.name, family.summary);
  }
  return text;
}

// CLI11 would read "[a]" as a list, so such a word gets this character, which no argument has.
constexpr char shield = '\0';

/// In the reverse order that CLI11 wants.
std::vector<std::string> shielded(std::span<char*> arguments) {
  std::vector<std::string> words(arguments.rbegin(), arguments.rend());
  for (std::string& word : words) {
    if (word.starts_with('[') && word.ends_with(']')) word += shield;
  }
  return words;
}

std::string unshielded(const std::string& word) { return word.substr(0, word.find(shield)); }

void add_flag(CLI::App& app, const FlagGroup& group, const Flag& flag, Settings& settings) {
  const std::string names =
      fmt::format("{}--{}", flag.letter ? fmt::format("-{},", flag.letter) : "", flag.name);
  const std::string help = fmt::format("{}{}", flag.help, flag.repeatable ? " (repeatable)" : "");
  const auto apply = [&flag, &settings](const CLI::results_t& values) {
    for (const std::string& value : values) flag.use(settings, unshielded(value));
    return true;
  };
  CLI::Option* option =
      flag.value.empty()
          ? app.add_flag_callback(
                   names, [apply] { apply({""}); }, help)
                ->disable_flag_override()
          : app.add_option(names, apply, help)->type_name(std::string(flag.value))->take_all();
  // --strength is about the --adapter before it, so repeatable flags apply in the order given.
  if (flag.repeatable) option->trigger_on_parse();
  option->group(std::string(group.title));
}

void add_command(CLI::App& program, const CommandDefinition& command, std::span<char*> arguments,
                 Settings& settings) {
  CLI::App& app = *program.add_subcommand(std::string(command.name), std::string(command.summary));
  app.preparse_callback([&](size_t) { settings.command = command.command; });
  // Declaring the flags of every command would take a tenth of a short run.
  if (std::ranges::count(arguments, command.name) == 0) return;
  const auto add_paths = [&settings](const CLI::results_t& values) {
    std::ranges::transform(values, std::back_inserter(settings.paths), unshielded);
    return true;
  };
  for (const Argument& argument : command.arguments) {
    CLI::Option* option =
        app.add_option(std::string(argument.name), add_paths, std::string(argument.help))
            ->required();
    if (argument.repeatable) option->expected(1, -1)->allow_extra_args()->take_all();
  }
  for (const FlagGroup& group : command.groups) {
    for (const Flag& flag : group.flags) add_flag(app, group, flag, settings);
  }
}

/// Examples are added here because CLI11 would reflow them.
std::string help_text(const CLI::App& program, Command chosen) {
  const bool lists_formats = chosen == Command::none || chosen == Command::convert;
  const auto width = terminal_width(stdout);
  const std::string text =
      wrapped(program.help() + "\n" + (lists_formats ? formats_text() + "\n" : ""), width);
  std::vector<Example> firsts;
  for (const CommandDefinition& command : commands()) {
    if (command.command == chosen) {
      // Most readers want an example, so those come before the long list of flags.
      const size_t lists = text.find("\n\n") + 2;
      return text.substr(0, lists) + examples_text(command.examples) + "\n" + text.substr(lists);
    }
    firsts.push_back(command.examples.front());
  }
  return text + examples_text(firsts) +
         wrapped(
             "\nExit status: 0 success; 1 bad, unsupported or differing checkpoint;\n"
             "2 wrong usage; 3 the environment failed.\n"
             "'unquant COMMAND --help' lists a command's flags.\n",
             width);
}

std::string unknown_command(const CLI::App& program, std::string_view word) {
  std::vector<std::string> names;
  for (const CLI::App* command : program.get_subcommands({})) names.push_back(command->get_name());
  return fmt::format("there is no command {}{}", quote(word), suggestion(word, names));
}

/// CLI11 would complain of whatever follows from the mistake, such as a path too many.
std::optional<std::string> unknown_flag(const CLI::App& program) {
  const auto chosen = program.get_subcommands();
  const CLI::App& app = chosen.empty() ? program : *chosen.front();
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }
  for (const std::string& word : program.remaining(true)) {
    if (!word.starts_with('-') || word == "--") continue;
    const std::string flag = unshielded(word).substr(0, word.find('='));
    if (std::ranges::count(names, flag) > 0) continue;
    return fmt::format("{} has no flag {}{}", app.get_name(), quote(flag), suggestion(flag, names));
  }
  return std::nullopt;
}

remote::Listeners log_listeners(Command command) {
  const auto note = [](std::string_view line) {
    // On a terminal it takes the place of the progress bar, which is then drawn below it.
    log_line(Severity::note, fmt::format("{}{}", is_terminal(stderr) ? "\r\x1b[K" : "", line));
  };
  remote::Listeners listeners{log_detail, note};
  // The log of a conversion is the only record of which commit it was made from.
  if (writes_checkpoint(command)) listeners.pinned = note;
  return listeners;
}

void apply_environment(std::span<char*> arguments, Settings& settings) {
  const char* method = std::getenv("UNQUANT_IO");
  const auto is_io_flag = [](std::string_view argument) {
    return argument == "--io" || argument.starts_with("--io=");
  };
  if (!method || *method == '\0' || std::ranges::any_of(arguments, is_io_flag)) return;
  try {
    settings.options.model.source.io = read_io_method(method);
  } catch (const std::invalid_argument& problem) {
    fail(Code::usage, {}, "UNQUANT_IO: {}", problem.what());
  }
}

[[noreturn]] void refuse_usage(std::string_view problem, Command chosen) {
  const auto command = std::ranges::find(commands(), chosen, &CommandDefinition::command);
  fail(Code::usage, {}, "{}{} 'unquant {}--help'", remote::without_url_secrets(problem),
       problem.ends_with('?') ? " See" : "; see",
       command == commands().end() ? "" : fmt::format("{} ", command->name));
}

void check_quantize_flags(const Settings& settings) {
  const auto refuse = [](std::string_view problem) { refuse_usage(problem, Command::quantize); };
  if (!settings.scheme && !settings.reference)
    refuse("--scheme or --like is needed: a format, or the checkpoint whose layout DEST gets");
  if (settings.scheme && settings.reference) refuse("--scheme and --like exclude each other");
  if (settings.scheme && settings.scales == ScaleMode::keep)
    refuse("--scales keep needs --like, since a scheme has no scales to keep");
  if (settings.reference && (!settings.kept_dense.empty() || settings.options.types.dtype))
    refuse("--keep and --dtype are for --scheme; with --like, the reference decides");
}

}  // namespace

std::optional<std::string> parse_command_line(int argc, char** argv, Settings& settings) {
  const std::span arguments(argv, static_cast<size_t>(argc));
  // Even a command line that does not parse is answered in JSON.
  settings.json = std::ranges::count(arguments, std::string_view("--json")) > 0;

  CLI::App program(std::string(program_summary), "unquant");
  program.get_formatter()->column_width(28);
  program.require_subcommand(0, 1);
  const CLI::Option* version = program.add_flag("-V,--version")
                                   ->description("Print the version, the SIMD target and the GPU");
  for (const CommandDefinition& command : commands())
    add_command(program, command, arguments, settings);
  std::string manual;
  program.add_subcommand("generate", "Print the man page, or shell completions")
      ->add_option("KIND", manual, "man, bash or zsh")
      ->required();

  try {
    program.parse(shielded(arguments.subspan(1)));
  } catch (const CLI::CallForHelp&) {
    return help_text(program, settings.command);
  } catch (const CLI::ParseError& error) {
    const bool no_command = program.get_subcommands().empty() && argc > 1 && argv[1][0] != '-';
    refuse_usage(no_command ? unknown_command(program, argv[1])
                            : unknown_flag(program).value_or(error.what()),
                 settings.command);
  }
  if (version->count() > 0) return version_text();
  if (!manual.empty()) return generate_manual(manual);
  if (settings.command == Command::none)
    refuse_usage("a command is needed: convert, validate, inspect, diff or quantize",
                 Command::none);
  if (settings.command == Command::quantize) check_quantize_flags(settings);
  if (std::ranges::count(settings.paths, "") > 0 ||
      (settings.command == Command::quantize && settings.reference == Path()))
    refuse_usage("a path is empty; is a shell variable unset?", settings.command);
  apply_environment(arguments, settings);
  admit_urls(settings, log_listeners(settings.command));
  settings.options.model.source.threads = settings.options.resources.usable_threads();
  return std::nullopt;
}

}  // namespace unquant::cli
