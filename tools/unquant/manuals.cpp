#include "manuals.h"

#include <algorithm>

#include "definitions.h"
#include "storage/remote/url.h"

namespace unquant::cli {
namespace {

std::string replaced(std::string_view text,
                     std::initializer_list<std::pair<char, std::string_view>> rules) {
  std::string result;
  for (const char c : text) {
    const auto* rule = std::ranges::find(rules, c, &std::pair<char, std::string_view>::first);
    result += rule == rules.end() ? std::string_view(&c, 1) : rule->second;
  }
  return result;
}

/// The words that a flag takes, between spaces; empty if it takes anything.
std::string choices(const Flag& flag) {
  std::string codes;
  if (flag.value == "CODE") {
    for (const CodeInfo& code : all_codes()) codes += fmt::format("{} ", code.name);
  }
  return contains(flag.value, "|") ? replaced(flag.value, {{'|', " "}}) : codes;
}

std::string roff(std::string_view text) {
  return replaced(text, {{'\\', "\\e"}, {'-', "\\-"}, {'\'', "\\(aq"}});
}

std::string man_group(const FlagGroup& group) {
  std::string text = fmt::format(".SS {}\n", group.title);
  for (const Flag& flag : group.flags) {
    text += fmt::format(".TP\n\\fB{}\\-\\-{}\\fR \\fI{}\\fR\n{}.{}\n",
                        flag.letter ? fmt::format("\\-{}, ", flag.letter) : "", roff(flag.name),
                        roff(flag.value), roff(flag.help), flag.repeatable ? " Repeatable." : "");
  }
  return text;
}

bool is_common(const FlagGroup& group) {
  return std::ranges::all_of(commands(), [&](const CommandDefinition& command) {
    return std::ranges::count(command.groups, group.title, &FlagGroup::title) > 0;
  });
}

std::string man_page() {
  std::string text = fmt::format(
      ".TH UNQUANT 1 \"\" \"unquant {}\"\n.SH NAME\nunquant \\- {}\n.SH SYNOPSIS\n.nf\n",
      UNQUANT_VERSION, program_summary);
  for (const CommandDefinition& command : commands()) {
    text += fmt::format("\\fBunquant {}\\fR [\\fIflags\\fR]", command.name);
    for (const Argument& argument : command.arguments)
      text += fmt::format(" \\fI{}\\fR{}", argument.name, argument.repeatable ? "..." : "");
    text += "\n";
  }
  text +=
      "\\fBunquant generate\\fR man|bash|zsh\n\\fBunquant\\fR \\-\\-help | \\-\\-version\n.fi\n";
  for (const CommandDefinition& command : commands()) {
    text += fmt::format(".SH \"unquant {}\"\n{}.\n", command.name, roff(command.summary));
    for (const Argument& argument : command.arguments)
      text += fmt::format(".TP\n.I {}\n{}.\n", argument.name, roff(argument.help));
    for (const FlagGroup& group : command.groups) text += is_common(group) ? "" : man_group(group);
    text += ".SS Examples\n";
    for (const Example& example : command.examples)
      text += fmt::format(".TP\n{}:\n.B {}\n", roff(example.purpose), roff(example.line));
  }
  text += ".SH FLAGS OF EVERY COMMAND\n";
  for (const FlagGroup& group : commands().front().groups)
    text += is_common(group) ? man_group(group) : "";
  text += ".SH FORMATS\n";
  for (const Family& family : families()) {
    if (!family.summary.empty())
      text += fmt::format(".IP {}\n{}.\n", roff(family.name), roff(family.summary));
  }
  return text + R"(.SH EXIT STATUS
.IP 0
Success.
.IP 1
The checkpoint is invalid, incomplete or unsupported, or diff found a difference.
.IP 2
Wrong usage, or DEST is in the way.
.IP 3
The environment failed: a missing path, permissions, the disk, the network or the GPU.
.IP 128+n
Stopped by signal n.
.SH ENVIRONMENT
.IP UNQUANT_IO
The default of \-\-io.
.IP UNQUANT_SIMD
Forces avx512, avx2, neon or scalar.
.IP UNQUANT_GPU_THRESHOLD
The decoded bytes for each thread from which \-\-device auto tries a GPU.
.IP HF_TOKEN
The token for private and gated repositories; else the file HF_TOKEN_PATH, else HF_HOME/token.
It is sent only to the endpoint.
.IP HF_ENDPOINT
The Hub, or a mirror of it, that hf:// names.
.IP "HF_HOME, HF_HUB_CACHE"
Where the Hub's client keeps its cache. Files in it are used, and it is never written.
.IP HF_HUB_OFFLINE
If 1, no request is made, and a repository is what the cache has of it.
.IP HF_HUB_DOWNLOAD_TIMEOUT
The seconds of silence after which a request is tried again (default 30).
.IP "SSL_CERT_FILE, SSL_CERT_DIR"
The certificate authorities to trust.
.IP NO_COLOR
Turns colour off.
)";
}

std::string bash_completions() {
  std::string names;
  std::string cases;
  std::map<std::string_view, std::string> values;
  for (const CommandDefinition& command : commands()) {
    names += fmt::format("{} ", command.name);
    std::string flags = "--help";
    for (const FlagGroup& group : command.groups) {
      for (const Flag& flag : group.flags) {
        flags += fmt::format(" --{}", flag.name);
        if (!flag.value.empty() && flag.value != "FILE") values[flag.name] = choices(flag);
      }
    }
    cases += fmt::format("    {}:*:-*) words='{}' ;;\n", command.name, flags);
  }
  for (const auto& [name, words] : values)
    cases += fmt::format("    *:--{}:*) words='{}' ;;\n", name, words);
  return fmt::format(R"(_unquant() {{
  local current=${{COMP_WORDS[COMP_CWORD]}} words
  case ${{COMP_WORDS[1]}}:${{COMP_WORDS[COMP_CWORD - 1]}}:$current in
    "$current:${{COMP_WORDS[0]}}:"*) words='{}generate --help --version' ;;
    generate:*) words='man bash zsh' ;;
{}    *) COMPREPLY=(); return ;;
  esac
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}}
complete -o default -F _unquant unquant
)",
                     names, cases);
}

std::string zsh_text(std::string_view text) {
  return replaced(text, {{'\'', "'\\''"}, {'[', "\\["}, {']', "\\]"}, {':', "\\:"}});
}

std::string zsh_completions() {
  std::string names;
  std::string cases;
  for (const CommandDefinition& command : commands()) {
    names += fmt::format("    '{}:{}'\n", command.name, zsh_text(command.summary));
    cases += fmt::format("  {}) _arguments \\\n", command.name);
    for (const FlagGroup& group : command.groups) {
      for (const Flag& flag : group.flags) {
        const std::string words = choices(flag);
        const std::string action = flag.value == "FILE" ? "_files"
                                   : words.empty()      ? " "
                                                        : "(" + words + ")";
        cases += fmt::format("    '{}--{}[{}]{}' \\\n", flag.repeatable ? "*" : "", flag.name,
                             zsh_text(flag.help),
                             flag.value.empty() ? "" : fmt::format(":{}:{}", flag.name, action));
      }
    }
    cases += "    '--help[Print the flags and examples]' '*:checkpoint:_files' ;;\n";
  }
  return fmt::format(R"(#compdef unquant
if (( CURRENT == 2 )); then
  local -a subcommands=(
{}    'generate:Print the man page, or shell completions'
  )
  _describe command subcommands
  return
fi
shift words
(( CURRENT-- ))
case $words[1] in
  generate) compadd man bash zsh ;;
{}esac
)",
                     names, cases);
}

}  // namespace

std::string generate_manual(std::string_view kind) {
  if (kind == "man") return man_page();
  if (kind == "bash") return bash_completions();
  if (kind == "zsh") return zsh_completions();
  fail(Code::usage, {}, "{} is not one of man, bash, zsh",
       quote(remote::without_url_secrets(kind)));
}

}  // namespace unquant::cli
