#include "storage/store.h"

#include <mutex>
#include <unordered_map>

#include "base/finding.h"
#include "base/text.h"

namespace unquant {
namespace {

class LocalStore final : public Store {
 public:
  explicit LocalStore(IoMethod method) : method_(method) {}

  std::optional<FileInfo> find(const Path& path) const override {
    return remembered(files_, path, find_file);
  }

  std::vector<std::string> list(const Path& folder) const override {
    return remembered(folders_, folder, list_folder);
  }

  Path resolve(const Path& path) const override { return std::filesystem::canonical(path); }

  std::unique_ptr<Input> open(const Path& path, Content content) const override {
    return open_input(path, find(path), content == Content::weights ? method_ : IoMethod::read);
  }

 private:
  template <class Answer>
  using Answers = std::unordered_map<std::string, Answer>;

  template <class Answer>
  Answer remembered(Answers<Answer>& answers, const Path& path, Answer (*ask)(const Path&)) const {
    const std::lock_guard lock(mutex_);
    const auto known = answers.find(path.native());
    if (known != answers.end()) return known->second;
    return answers.emplace(path.native(), ask(path)).first->second;
  }

  IoMethod method_;
  mutable std::mutex mutex_;
  mutable Answers<std::optional<FileInfo>> files_;
  mutable Answers<std::vector<std::string>> folders_;
};

}  // namespace

void Store::fail_missing(const Path& path) const {
  const bool may_be_repository = std::distance(path.begin(), path.end()) == 2 &&
                                 path.is_relative() && path.has_filename() &&
                                 !path.native().starts_with('.') && !find(path.parent_path());
  fail(Code::not_found, {path.string()}, "no such file or folder{}",
       may_be_repository
           ? "; a repository of the Hub is named " + shell_word("hf://" + path.string())
           : "");
}

std::string Store::read_text(const Path& path) const {
  const auto input = open(path, Content::other);
  if (input->size() > max_text_file_bytes) {
    fail(Code::limit_exceeded, {path.string()}, "{} is over the limit of 256 MiB for a JSON file",
         human_bytes(input->size()));
  }
  return input->read_text(0, input->size());
}

std::unique_ptr<Store> open_local_store(IoMethod method) {
  return std::make_unique<LocalStore>(method);
}

}  // namespace unquant
