#include "remote/environment.h"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "core/finding.h"
#include "core/json_text.h"
#include "core/text.h"
#include "remote/response.h"

namespace unquant::remote {
namespace {

/// An empty variable counts as unset.
std::string variable(const char* name, const std::string& otherwise = {}) {
  const char* value = std::getenv(name);
  const std::string_view text = trimmed(value ? value : "");
  return text.empty() ? otherwise : std::string(text);
}

/// No shell has expanded the "~" of a value that was in quotes, or in a container's settings.
Path path_variable(const char* name, const Path& otherwise) {
  const std::string value = variable(name, otherwise);
  return value == "~" || value.starts_with("~/") ? variable("HOME", "~") + value.substr(1) : value;
}

Url read_endpoint() {
  std::optional<Url> url = Url::parse(variable("HF_ENDPOINT", "https://huggingface.co"));
  if (!url || !url->is_http() || !url->query.empty())
    fail(Code::usage, {}, "HF_ENDPOINT must be an https:// or http:// URL with no query");
  return std::move(*url);
}

std::string file_text(const Path& path) {
  std::string text;
  std::ifstream file(path);
  std::getline(file, text, '\0');
  return text.starts_with(byte_order_mark) ? text.substr(byte_order_mark.size()) : text;
}

/// `stored_tokens` is an INI file with a section for each login.
std::string stored_token(const std::string& text, const std::string& section) {
  bool inside = false;
  for (const std::string_view whole_line : split(text, '\n')) {
    const std::string_view line = trimmed(whole_line);
    const size_t equals = line.find('=');
    if (line.starts_with('[')) {
      inside = line == "[" + section + "]";
    } else if (inside && equals != std::string_view::npos &&
               trimmed(line.substr(0, equals)) == "hf_token") {
      return std::string(trimmed(line.substr(equals + 1)));
    }
  }
  return {};
}

bool is_true(const std::string& value) {
  return is_one_of(lowercase(value), {"1", "on", "yes", "true"});
}

void read_token(const Path& home, Environment& environment) {
  if (is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return;
  const Path path = path_variable("HF_TOKEN_PATH", home / "token");
  const char* name = variable("HF_TOKEN").empty() ? "HUGGING_FACE_HUB_TOKEN" : "HF_TOKEN";
  if (const std::string profile = variable("HF_PROFILE"); !profile.empty()) {
    environment.token =
        stored_token(file_text(path.parent_path() / "stored_tokens"), "oauth-" + profile);
    environment.token_source = fmt::format("the profile {} (HF_PROFILE)", quote(profile));
  } else if (!variable(name).empty()) {
    environment.token = variable(name);
    environment.token_source = name;
  } else {
    environment.token = trimmed(file_text(path));
    environment.token_source = "the file " + path.string();
    if (!variable("HF_TOKEN_PATH").empty()) environment.token_source += " (HF_TOKEN_PATH)";
  }
  // A line break would end the header that carries it.
  if (std::ranges::any_of(environment.token, [](unsigned char c) { return c < ' ' || c > '~'; })) {
    fail(Code::usage, {}, "the token in {} has a line break or another character that no token has",
         environment.token_source);
  }
}

/// The libcurl of a package knows only the place that its own builder had for them.
std::string system_certificates() {
  for (const char* bundle : {
           "/etc/ssl/certs/ca-certificates.crt",                 // Debian, Ubuntu, Arch
           "/etc/pki/tls/certs/ca-bundle.crt",                   // Red Hat, Amazon Linux
           "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // Fedora
           "/etc/ssl/ca-bundle.pem",                             // SUSE
           "/etc/ssl/cert.pem",
       }) {
    if (std::ifstream(bundle)) return bundle;
  }
  return {};
}

Seconds read_patience(Seconds otherwise) {
  const std::string text = variable("HF_HUB_DOWNLOAD_TIMEOUT");
  if (text.empty()) return otherwise;
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != '\0' || !std::isfinite(seconds) || seconds <= 0) {
    fail(Code::usage, {}, "HF_HUB_DOWNLOAD_TIMEOUT must be a number of seconds above 0, not {}",
         quote(text));
  }
  return Seconds(seconds);
}

}  // namespace

Environment read_environment() {
  const Path home =
      path_variable("HF_HOME", path_variable("XDG_CACHE_HOME", "~/.cache") / "huggingface");
  Environment environment;
  environment.endpoint = read_endpoint();
  read_token(home, environment);
  environment.cache =
      path_variable("HF_HUB_CACHE", path_variable("HUGGINGFACE_HUB_CACHE", home / "hub"));
  environment.offline = is_true(variable("HF_HUB_OFFLINE", variable("TRANSFORMERS_OFFLINE")));
  environment.patience = read_patience(environment.patience);
  environment.certificate_file = variable("SSL_CERT_FILE", system_certificates());
  environment.certificate_folder = variable("SSL_CERT_DIR");
  return environment;
}

}  // namespace unquant::remote
