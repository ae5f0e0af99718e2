#include "storage/remote/connection.h"

#include <curl/curl.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "base/finding.h"
#include "base/json.h"
#include "base/threads.h"

namespace unquant::remote {
namespace {

bool is_any_status(long status, std::initializer_list<long> choices) {
  return std::ranges::count(choices, status) > 0;
}

/// The value of `name` in a list such as `"api";r=0;t=55`, without quotes.
std::string_view parameter(std::string_view list, std::string_view name) {
  for (const std::string_view item : split(list, ';')) {
    const size_t equals = item.find('=');
    if (equals == std::string_view::npos || lowercase(trimmed(item.substr(0, equals))) != name)
      continue;
    std::string_view value = trimmed(item.substr(equals + 1));
    if (value.starts_with('"')) value.remove_prefix(1);
    return value.substr(0, value.find_first_of("\","));
  }
  return {};
}

}  // namespace

std::string_view Response::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string_view() : found->second;
}

bool Response::is_redirect() const {
  return is_any_status(status, {301, 302, 303, 307, 308}) && !header("location").empty();
}

bool Response::is_worth_retrying() const {
  if (is_one_of(header("x-error-code"),
                {"RepoNotFound", "RevisionNotFound", "EntryNotFound", "GatedRepo"}))
    return false;
  if (!fault.empty()) return !fault_is_lasting;
  return is_any_status(status, {408, 429, 500, 502, 503, 504});
}

std::string Response::outcome() const {
  return fault.empty() ? fmt::format("HTTP {}", status) : fault;
}

u64 Response::wait_asked() const {
  u64 seconds = retry_after;
  for (const std::string_view limit : split(header("ratelimit"), ',')) {
    if (parameter(limit, "r") == "0")
      seconds = std::max(seconds, parse_count(parameter(limit, "t")).value_or(0));
  }
  return seconds;
}

std::optional<std::string> Response::next_page() const {
  // A URL may have commas and semicolons in it, but no angle brackets.
  const std::vector<std::string_view> pieces = split(header("link"), '<');
  for (const std::string_view link : std::span(pieces).subspan(1)) {
    const size_t end = link.find('>');
    if (end == std::string_view::npos) continue;
    const std::string relations = lowercase(parameter(link.substr(end), "rel"));
    if (is_among("next", split(relations, ' '))) return std::string(link.substr(0, end));
  }
  return std::nullopt;
}

std::optional<ContentRange> parse_content_range(std::string_view text) {
  constexpr std::string_view unit = "bytes ";
  const size_t dash = text.find('-');
  const size_t slash = text.find('/');
  if (!lowercase(text).starts_with(unit) || slash == std::string_view::npos || dash > slash)
    return std::nullopt;
  const auto first = parse_count(text.substr(unit.size(), dash - unit.size()));
  const auto last = parse_count(text.substr(dash + 1, slash - dash - 1));
  const auto total = parse_count(text.substr(slash + 1));
  if (!first || !last || !total || *first > *last || *last >= *total) return std::nullopt;
  return ContentRange{*first, *last, *total};
}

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
  return std::string(without_mark(text));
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

/// Finds the system's CA bundle, since a packaged libcurl knows only the path on its build machine.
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

namespace {

using HeaderList = std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)>;

HeaderList make_header_list(std::span<const std::string> headers) {
  HeaderList list(nullptr, curl_slist_free_all);
  for (const std::string& header : headers) {
    curl_slist* first = curl_slist_append(list.get(), header.c_str());
    if (!first) throw std::bad_alloc();
    if (!list) list.reset(first);
  }
  return list;
}

/// libcurl's longer messages are not used: they can quote a URL, or a proxy's password.
void note_fault(CURLcode code, Response& response) {
  switch (code) {
    case CURLE_OUT_OF_MEMORY: throw std::bad_alloc();
    case CURLE_PEER_FAILED_VERIFICATION:
      response.fault =
          "its certificate is not trusted, or is for another host; SSL_CERT_FILE names the "
          "authorities to trust";
      break;
    case CURLE_SSL_CACERT_BADFILE:
      response.fault = "the trusted certificates cannot be read; check SSL_CERT_FILE";
      break;
    case CURLE_PARTIAL_FILE: response.fault = "the connection was cut"; return;
    default: response.fault = curl_easy_strerror(code); return;
  }
  response.fault_is_lasting = true;
}

/// A request that is under way for as long as this exists.
class Transfer {
 public:
  Transfer(CURLM* multi, CURL* easy, Receiver& receiver, Response& response)
      : multi_(multi), easy_(easy), receiver_(receiver), response_(response) {
    curl_easy_setopt(easy_, CURLOPT_WRITEFUNCTION, &Transfer::on_bytes);
    curl_easy_setopt(easy_, CURLOPT_WRITEDATA, this);
    if (curl_multi_add_handle(multi_, easy_) != CURLM_OK) throw std::bad_alloc();
  }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() { curl_multi_remove_handle(multi_, easy_); }

  void run(Seconds patience) {
    using Clock = std::chrono::steady_clock;
    auto last_heard = Clock::now();
    for (i64 heard = 0; advance();) {
      check_interrupt();
      if (const i64 now = bytes_heard(); std::exchange(heard, now) != now) {
        last_heard = Clock::now();
      } else if (Clock::now() - last_heard > patience) {
        response_.fault = fmt::format(
            "it timed out after {} s of silence (HF_HUB_DOWNLOAD_TIMEOUT)", patience.count());
        return;
      }
      curl_multi_poll(multi_, nullptr, 0, static_cast<int>(poll_interval.count()), nullptr);
    }
    if (thrown_) std::rethrow_exception(thrown_);

    int more = 0;
    const CURLMsg* end = curl_multi_info_read(multi_, &more);
    const CURLcode code = end ? end->data.result : CURLE_RECV_ERROR;
    if (code == CURLE_OK) {
      begin();
    } else if (!hung_up_) {
      note_fault(code, response_);
    }
  }

 private:
  /// A refusal's body is read so that the connection can be reused, but only up to this size.
  static constexpr size_t longest_refusal = 64 * KiB;

  bool advance() {
    int running = 0;
    return curl_multi_perform(multi_, &running) == CURLM_OK && running > 0;
  }

  i64 bytes_heard() const {
    long header = 0;
    curl_off_t body = 0;
    curl_easy_getinfo(easy_, CURLINFO_HEADER_SIZE, &header);
    curl_easy_getinfo(easy_, CURLINFO_SIZE_DOWNLOAD_T, &body);
    return header + body;
  }

  /// Records the status and the headers, once, after all of them have arrived.
  void begin() {
    if (std::exchange(begun_, true)) return;
    curl_easy_getinfo(easy_, CURLINFO_RESPONSE_CODE, &response_.status);
    for (curl_header* header = curl_easy_nextheader(easy_, CURLH_HEADER, -1, nullptr); header;
         header = curl_easy_nextheader(easy_, CURLH_HEADER, -1, header)) {
      std::string& value = response_.headers[lowercase(header->name)];
      value.append(value.empty() ? "" : ", ").append(trimmed(header->value));
    }
    curl_off_t retry_after = 0;
    curl_easy_getinfo(easy_, CURLINFO_RETRY_AFTER, &retry_after);
    response_.retry_after = static_cast<u64>(std::max<curl_off_t>(retry_after, 0));
    if (response_.has_content()) receiver_.begin(response_);
  }

  bool take(std::string_view bytes) {
    begin();
    if (response_.has_content()) return receiver_.take(bytes);
    return response_.body.append(bytes).size() < longest_refusal;
  }

  /// No exception may pass through libcurl.
  static size_t on_bytes(const char* bytes, size_t /*one*/, size_t count, void* context) {
    Transfer& transfer = *static_cast<Transfer*>(context);
    try {
      if (transfer.take({bytes, count})) return count;
    } catch (...) {
      transfer.thrown_ = std::current_exception();
    }
    transfer.hung_up_ = true;
    return CURL_WRITEFUNC_ERROR;
  }

  CURLM* multi_;
  CURL* easy_;
  Receiver& receiver_;
  Response& response_;
  std::exception_ptr thrown_;
  bool begun_ = false;
  bool hung_up_ = false;
};

}  // namespace

/// Only the multi interface returns often enough to notice a signal. It also owns the sockets.
struct Connection::Handles {
  std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi{curl_multi_init(),
                                                              curl_multi_cleanup};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> easy{curl_easy_init(), curl_easy_cleanup};
};

Connection::Connection(const Environment& environment) : patience_(environment.patience) {
  [[maybe_unused]] static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  handles_ = std::make_unique<Handles>();
  if (!handles_->multi || !handles_->easy) throw std::bad_alloc();
  curl_multi_setopt(handles_->multi.get(), CURLMOPT_MAXCONNECTS, most_sockets);
  curl_multi_setopt(handles_->multi.get(), CURLMOPT_MAX_TOTAL_CONNECTIONS, most_sockets);

  CURL* easy = handles_->easy.get();
  curl_easy_setopt(easy, CURLOPT_PROTOCOLS_STR, "http,https");
  // Each connection carries one range at a time, so HTTP/2 would add only its flow control.
  curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
  curl_easy_setopt(easy, CURLOPT_USERAGENT, "unquant/" UNQUANT_VERSION);
  curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L);  // A signal does not wait for a name server.
  curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, static_cast<long>(256 * KiB));  // Fewer system calls.
  if (!environment.certificate_file.empty())
    curl_easy_setopt(easy, CURLOPT_CAINFO, environment.certificate_file.c_str());
  if (!environment.certificate_folder.empty())
    curl_easy_setopt(easy, CURLOPT_CAPATH, environment.certificate_folder.c_str());
}

Connection::~Connection() = default;

Response Connection::exchange(Method method, const Url& url, std::span<const std::string> headers,
                              Receiver& receiver) {
  check_interrupt();
  CURL* easy = handles_->easy.get();
  const HeaderList list = make_header_list(headers);
  curl_easy_setopt(easy, CURLOPT_URL, url.text.c_str());
  curl_easy_setopt(easy, CURLOPT_HTTPHEADER, list.get());
  curl_easy_setopt(easy, method == Method::head ? CURLOPT_NOBODY : CURLOPT_HTTPGET, 1L);

  Response response;
  response.url = url;
  Transfer(handles_->multi.get(), easy, receiver, response).run(patience_);
  return response;
}

}  // namespace unquant::remote
