#include "container/state_dict.h"

#include <unordered_set>

#include "base/name_table.h"
#include "base/text.h"
#include "container/torch_file.h"

namespace unquant {
namespace {

constexpr size_t max_nesting = 128;
constexpr size_t max_key_bytes = 4 * KiB;
constexpr size_t most_listed_dicts = 40;

std::string key_text(PyValue key) {
  if (const auto number = key.integer()) return std::to_string(*number);
  return std::string(key.text().substr(0, max_key_bytes));
}

class DictSearch {
 public:
  struct Found {
    std::string path;
    PyValue dict;
  };

  DictSearch(const RankOf& rank_of, const std::string& file) : rank_of_(rank_of), file_(file) {}

  /// The dicts that hold a matrix, leaving out those of optimizers.
  std::vector<Found> candidates(PyValue root) {
    visit(root);
    if (found_.empty() && holds_only_tensors(root)) found_.push_back({".", root});
    return std::move(found_);
  }

  /// Keys may hold dots themselves, so each that the path starts with is tried.
  std::optional<PyValue> follow(PyValue value, std::string_view path, size_t depth = 0) {
    std::optional<PyValue> found;
    if (!enters(value, depth)) return found;
    for_each_child(value, [&](PyValue key, PyValue child) {
      const std::string text = key_text(key);
      if (found || !path.starts_with(text)) return;
      if (path.size() == text.size() && child.is(PyValue::Kind::dict)) found = child;
      if (path.size() > text.size() && path[text.size()] == '.')
        found = follow(child, path.substr(text.size() + 1), depth + 1);
    });
    return found;
  }

 private:
  /// The key of an item of a list is its index.
  static void for_each_child(PyValue value, const auto& visit) {
    const auto items = value.items();
    const size_t step = value.is(PyValue::Kind::dict) ? 2 : 1;
    for (size_t i = 0; i < items.size(); i += step)
      visit(step == 2 ? items[i] : PyValue::of_count(i), items[i + step - 1]);
  }

  /// A container that several others share is entered once.
  bool enters(PyValue value, size_t depth) {
    if (value.items().empty() || !seen_.insert(value.identity()).second) return false;
    if (depth > max_nesting)
      fail(Code::limit_exceeded, {file_}, "its objects nest more than {} deep", max_nesting);
    return true;
  }

  bool holds_only_tensors(PyValue value) const {
    bool only = value.is(PyValue::Kind::dict) && !value.items().empty();
    for_each_child(value, [&](PyValue key, PyValue child) {
      only = only && key.is(PyValue::Kind::text) && rank_of_(child);
    });
    return only;
  }

  void visit(PyValue value) {
    if (!enters(value, path_.size()) || !value["param_groups"].is(PyValue::Kind::none)) return;
    bool holds_matrix = false;
    for_each_child(value, [&](PyValue key, PyValue child) {
      holds_matrix = holds_matrix || (key.is(PyValue::Kind::text) && rank_of_(child) >= 2);
      if (child.items().empty() || key.text().starts_with("optim")) return;
      path_.push_back(key_text(key));
      visit(child);
      path_.pop_back();
    });
    if (holds_matrix && found_.size() < most_listed_dicts)
      found_.push_back({path_.empty() ? "." : join(path_, "."), value});
  }

  const RankOf& rank_of_;
  const std::string& file_;
  std::unordered_set<const void*> seen_;
  std::vector<std::string> path_;
  std::vector<Found> found_;
};

std::string paths_of(std::span<const DictSearch::Found> dicts) {
  std::vector<std::string> paths;
  for (const DictSearch::Found& dict : dicts) paths.push_back(shell_word(dict.path));
  return join(paths);
}

[[noreturn]] void refuse_no_state_dict(PyValue root, const std::string& file) {
  // Some trainers put a whole module under a key.
  PyValue object = root;
  for (const PyValue& item : root.items()) {
    if (!item["_modules"].is(PyValue::Kind::none)) object = item;
  }
  if (object.name().empty())
    fail(Code::unsupported, {file}, "it holds no state dict; --state-dict names any other dict");
  fail(Code::unsupported, {file},
       "it holds a pickled {} and no state dict; load it in PyTorch, and save its state_dict()",
       is_torch_tensor(object) ? "tensor" : quote(object.name()));
}

DictSearch::Found find_state_dict(PyValue root, const RankOf& rank_of,
                                  const std::optional<std::string>& wanted,
                                  const std::string& file) {
  if (wanted == "." && root.is(PyValue::Kind::dict)) return {".", root};
  if (const auto dict = wanted ? DictSearch(rank_of, file).follow(root, *wanted) : std::nullopt)
    return {*wanted, *dict};
  std::vector<DictSearch::Found> found = DictSearch(rank_of, file).candidates(root);
  if (wanted) {
    fail(Code::no_match, {file}, "--state-dict {} matches no dict{}{}", quote(*wanted),
         found.empty() ? "" : "; weights are in ", paths_of(found));
  }
  if (found.empty()) refuse_no_state_dict(root, file);
  if (found.size() > 1) {
    fail(Code::ambiguous_set, {file}, "it holds several state dicts; give --state-dict one of {}",
         paths_of(found));
  }
  return std::move(found.front());
}

}  // namespace

std::optional<size_t> rank_of_torch_tensor(PyValue value) {
  if (!is_torch_tensor(value)) return std::nullopt;
  // A tensor of an unknown kind counts as a matrix, so that it is refused and not passed over.
  const auto shape = torch_shape(value);
  return shape ? shape->size() : 2;
}

std::vector<NamedValue> named_members(PyValue dict, const std::string& file) {
  const auto items = dict.is(PyValue::Kind::dict) ? dict.items() : std::span<const PyValue>();
  if (items.size() / 2 > max_state_dict_tensors) {
    fail(Code::limit_exceeded, {file}, "a dict is over the limit of {} members",
         with_commas(max_state_dict_tensors));
  }
  std::vector<NamedValue> members;
  NameTable names;
  for (size_t i = 0; i < items.size(); i += 2) {
    if (!items[i].is(PyValue::Kind::text)) continue;
    const std::string_view name = items[i].text();
    if (name.size() > max_key_bytes)
      fail(Code::limit_exceeded, {file}, "the name {} is over {} bytes", quote(name),
           max_key_bytes);
    if (!is_utf8(name) || name == "__metadata__")
      fail(Code::bad_entry, {file}, "{} cannot be the name of a tensor", quote(name));
    if (!names.insert(name).second)
      fail(Code::duplicate_key, {file, std::string(name)}, "a dict has {} twice", quote(name));
    members.push_back({name, items[i + 1]});
  }
  return members;
}

std::vector<NamedValue> choose_state_dict(PyValue root, const RankOf& rank_of,
                                          const std::optional<std::string>& wanted,
                                          const std::string& file, Header& header) {
  const auto [path, dict] = find_state_dict(root, rank_of, wanted, file);
  header.state_dict = path;
  std::vector<NamedValue> tensors;
  for (const NamedValue& member : named_members(dict, file)) {
    if (rank_of(member.value)) {
      tensors.push_back(member);
    } else {
      header.skipped.emplace_back(member.name);
    }
  }
  for (size_t i = 0; i < dict.items().size(); i += 2) {
    const PyValue key = dict.items()[i];
    if (!key.is(PyValue::Kind::text)) header.skipped.push_back(key_text(key));
  }
  if (tensors.empty())
    fail(Code::no_match, {file}, "--state-dict {} holds no tensor of its own", quote(path));
  return tensors;
}

}  // namespace unquant
