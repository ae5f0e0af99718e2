#include "container/pickle.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "base/finding.h"
#include "base/threads.h"

namespace unquant {

std::optional<i64> PyValue::integer() const {
  return is(Kind::integer) || is(Kind::boolean) ? std::optional(number_) : std::nullopt;
}

std::optional<u64> PyValue::count() const {
  return is(Kind::integer) && number_ >= 0 ? std::optional<u64>(number_) : std::nullopt;
}

std::optional<Shape> PyValue::counts() const {
  if (!(is(Kind::tuple) || is(Kind::list)) || items().size() > max_rank) return std::nullopt;
  Shape numbers;
  numbers.reserve(items().size());
  for (const PyValue& each : items()) {
    const auto number = each.count();
    if (!number) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

std::string_view PyValue::text() const {
  return is(Kind::text) ? std::string_view(static_cast<const char*>(address_), size_) : "";
}

std::span<const PyValue> PyValue::items() const {
  if (is(Kind::list) || is(Kind::dict)) return growing_items();
  if (is(Kind::tuple) || is(Kind::stored)) return {static_cast<const PyValue*>(address_), size_};
  return {};
}

PyValue PyValue::operator[](std::string_view key) const {
  // Only small dicts are asked for a key. A huge one that every tensor shared would take hours.
  constexpr size_t most_searched = 1024;
  const PyValue dict = is(Kind::record) ? state() : *this;
  if (!dict.is(Kind::dict)) return {};
  const auto members = dict.items().last(std::min(dict.items().size(), 2 * most_searched));
  for (size_t i = members.size(); i > 0; i -= 2) {
    if (members[i - 2].text() == key) return members[i - 1];
  }
  return {};
}

PyValue PyValue::callee() const {
  const PyValue named = is(Kind::record) ? parts(0) : *this;
  return named.is(Kind::global) ? named : PyValue();
}

PyValue PyValue::parts(size_t index) const {
  return is(Kind::none) ? PyValue() : static_cast<const PyValue*>(address_)[index];
}

class Unpickler {
 public:
  Unpickler(Pickle& pickle, const std::string& file)
      : pickle_(pickle), text_(*pickle.text_), file_(file) {}

  void run() {
    try {
      for (u64 steps = 1; step(take(1).front()); ++steps) {
        if (steps % MiB == 0) check_interrupt();
      }
      pickle_.root_ = pop();
      pickle_.length_ = at_;
    } catch (const EndOfText&) {
      pickle_.length_ = 0;
    }
  }

 private:
  using Kind = PyValue::Kind;
  struct EndOfText {};

  /// Returns false at the end of the program.
  bool step(char opcode) {
    // clang-format off
    switch (opcode) {
      case '.': return false;                                              // STOP
      case '\x80': check_protocol(number(1)); break;                       // PROTO
      case '\x95': take(8); break;                                         // FRAME
      case '(': marks_.push_back(stack_.size()); break;                    // MARK
      case '0': pop_value_or_mark(); break;                                // POP
      case '1': stack_.resize(take_mark()); break;                         // POP_MARK
      case '2': push(top()); break;                                        // DUP

      case 'N': push({}); break;                                           // NONE
      case '\x88': push({Kind::boolean, 1}); break;                        // NEWTRUE
      case '\x89': push({Kind::boolean, 0}); break;                        // NEWFALSE
      case 'K': push_count(number(1)); break;                              // BININT1
      case 'M': push_count(number(2)); break;                              // BININT2
      case 'J': push_signed(take(4)); break;                               // BININT
      case '\x8a': push_signed(counted(1)); break;                         // LONG1
      case '\x8b': push_signed(counted(4)); break;                         // LONG4
      case '\x8c': case 'U': push(text(counted(1))); break;                // SHORT_BINUNICODE, _BINSTRING
      case 'X': case 'T': push(text(counted(4))); break;                   // BINUNICODE, BINSTRING
      case '\x8d': push(text(counted(8))); break;                          // BINUNICODE8
      case 'G': push_other(8); break;                                      // BINFLOAT
      case 'C': push_other(number(1)); break;                              // SHORT_BINBYTES
      case 'B': push_other(number(4)); break;                              // BINBYTES
      case '\x8e': case '\x96': push_other(number(8)); break;              // BINBYTES8, BYTEARRAY8

      case ')': fold(Kind::tuple, start_of_last(0)); break;                // EMPTY_TUPLE
      case '\x85': fold(Kind::tuple, start_of_last(1)); break;             // TUPLE1
      case '\x86': fold(Kind::tuple, start_of_last(2)); break;             // TUPLE2
      case '\x87': fold(Kind::tuple, start_of_last(3)); break;             // TUPLE3
      case 't': case '\x91': fold(Kind::tuple, take_mark()); break;        // TUPLE, FROZENSET
      case ']': case '\x8f': push(pickle_.new_container(Kind::list)); break;  // EMPTY_LIST, _SET
      case '}': push(pickle_.new_dict()); break;                           // EMPTY_DICT
      case 'a': extend(Kind::list, start_of_last(1)); break;               // APPEND
      case 'e': case '\x90': extend(Kind::list, take_mark()); break;       // APPENDS, ADDITEMS
      case 's': extend(Kind::dict, start_of_last(2)); break;               // SETITEM
      case 'u': extend(Kind::dict, take_mark()); break;                    // SETITEMS

      case 'c': push_named_global(); break;                                // GLOBAL
      case '\x93': fold(Kind::global, start_of_last(2)); break;            // STACK_GLOBAL
      case 'R': case '\x81': call(); break;                                // REDUCE, NEWOBJ
      case '\x92': pop(); call(); break;                                   // NEWOBJ_EX
      case 'o': fold(Kind::other, take_mark()); break;                     // OBJ
      case 'b': set_state(); break;                                        // BUILD
      case 'Q': mark_as_stored(); break;                                   // BINPERSID

      case 'q': remember(number(1)); break;                                // BINPUT
      case 'r': remember(number(4)); break;                                // LONG_BINPUT
      case '\x94': remember(memo_.size()); break;                          // MEMOIZE
      case 'h': recall(number(1)); break;                                  // BINGET
      case 'j': recall(number(4)); break;                                  // LONG_BINGET
      default: refuse("an instruction that protocols 2 to 5 do not write");
    }
    // clang-format on
    return true;
  }

  [[noreturn]] void refuse(std::string_view what) const {
    fail(Code::bad_pickle, {file_}, "its pickle has {} at byte {}; the file is damaged", what, at_);
  }

  std::string_view take(u64 length) {
    if (length > text_.size() - at_) throw EndOfText{};
    at_ += length;
    return text_.substr(at_ - length, length);
  }
  u64 number(size_t width) {
    u64 value = 0;
    std::memcpy(&value, take(width).data(), width);
    return value;
  }
  std::string_view counted(size_t width) { return take(number(width)); }

  void check_protocol(u64 version) const {
    if (version > 5) refuse("an unknown protocol");
  }

  static PyValue text(std::string_view bytes) { return {Kind::text, bytes.data(), bytes.size()}; }

  void push(PyValue value) { stack_.push_back(value); }
  void push_count(u64 count) { push(PyValue::of_count(count)); }
  void push_signed(std::string_view bytes) {
    if (bytes.size() > sizeof(i64)) return push({Kind::other, 0});
    i64 value = !bytes.empty() && static_cast<i8>(bytes.back()) < 0 ? -1 : 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    push({Kind::integer, value});
  }
  void push_other(u64 length) {
    take(length);
    push({Kind::other, 0});
  }
  void push_named_global() {
    for (int line = 0; line < 2; ++line) {
      push(text(take(text_.substr(at_).find('\n'))));
      take(1);
    }
    fold(Kind::global, start_of_last(2));
  }

  /// Where the last `count` values begin. No instruction reaches below a mark.
  size_t start_of_last(size_t count) const {
    if (stack_.size() < count + (marks_.empty() ? 0 : marks_.back())) refuse("too few operands");
    return stack_.size() - count;
  }
  PyValue& top() { return stack_[start_of_last(1)]; }
  PyValue pop() {
    const PyValue value = top();
    stack_.pop_back();
    return value;
  }
  size_t take_mark() {
    if (marks_.empty()) refuse("no mark where it needs one");
    const size_t start = marks_.back();
    marks_.pop_back();
    return start;
  }
  void pop_value_or_mark() {
    const bool is_mark = !marks_.empty() && marks_.back() == stack_.size();
    stack_.resize(is_mark ? take_mark() : start_of_last(1));
  }

  /// Replaces the values from `start` on by one that holds them.
  void fold(Kind kind, size_t start) {
    const auto values = std::span(stack_).subspan(start);
    auto* kept = static_cast<PyValue*>(
        values.empty() ? nullptr
                       : pickle_.memory_->allocate(values.size_bytes(), alignof(PyValue)));
    std::uninitialized_copy(values.begin(), values.end(), kept);
    const PyValue folded(kind, kept, values.size());
    stack_.resize(start);
    push(folded);
  }

  /// Moves the values from `start` on into the container below them. A record keeps none.
  void extend(Kind kind, size_t start) {
    const auto values = std::span(stack_).subspan(start);
    const PyValue target = stack_[start_of_last(values.size() + 1)];
    if (!(target.is(kind) || target.is(Kind::record)) ||
        (kind == Kind::dict && values.size() % 2 != 0))
      refuse("items for something that cannot hold them");
    if (target.is(kind))
      target.growing_items().insert(target.growing_items().end(), values.begin(), values.end());
    stack_.resize(start);
  }

  void call() {
    const PyValue callee = stack_[start_of_last(2)];
    const PyValue arguments = top();
    const auto is = [&](std::string_view module, std::string_view name) {
      return callee.is(Kind::global) && callee.name() == name && callee.module() == module;
    };
    if (!arguments.is(Kind::tuple)) refuse("a call without arguments");
    const bool is_size = is("torch", "Size");
    if (!is_size && !is("collections", "OrderedDict")) {
      push({});
      return fold(Kind::record, start_of_last(3));
    }
    stack_.resize(start_of_last(2));
    push(is_size ? arguments.item(0) : ordered_dict(arguments.item(0).items()));
  }

  /// Python 2 passes the members to the constructor.
  PyValue ordered_dict(std::span<const PyValue> pairs) {
    copied_pairs_ += pairs.size();
    if (copied_pairs_ > text_.size()) refuse("more members than bytes");
    const PyValue dict = pickle_.new_dict();
    for (const PyValue& pair : pairs) Pickle::add_member(dict, pair.item(0), pair.item(1));
    return dict;
  }

  void set_state() {
    const PyValue state = pop();
    if (top().is(Kind::record)) static_cast<PyValue*>(const_cast<void*>(top().address_))[2] = state;
  }

  void mark_as_stored() {
    top().kind_ = top().is(Kind::tuple) ? Kind::stored : Kind::other;
    pickle_.persistent_ids_.push_back(top());
  }

  /// Python 2 numbers from 1, so one place may stay empty.
  void remember(u64 index) {
    if (index > memo_.size() + 1) {
      fail(Code::limit_exceeded, {file_}, "its pickle jumps from memo {} to memo {}", memo_.size(),
           index);
    }
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = top();
  }
  void recall(u64 index) {
    if (index >= memo_.size()) refuse("a reference to nothing");
    push(memo_[index]);
  }

  Pickle& pickle_;
  std::string_view text_;
  const std::string& file_;
  size_t at_ = 0;
  size_t copied_pairs_ = 0;
  std::vector<PyValue> stack_;
  std::vector<size_t> marks_;
  std::deque<PyValue> memo_;
};

Pickle::Pickle(std::string text, const std::string& file)
    : text_(std::make_unique<const std::string>(std::move(text))),
      memory_(std::make_unique<std::pmr::monotonic_buffer_resource>()) {
  Unpickler(*this, file).run();
}

PyValue Pickle::new_container(PyValue::Kind kind) {
  // No destructor is run, since all that a container owns is in `memory_` too.
  return {kind, std::pmr::polymorphic_allocator<>(memory_.get()).new_object<PyValue::Items>(), 0};
}

PyValue Pickle::new_dict() { return new_container(PyValue::Kind::dict); }

void Pickle::add_member(PyValue dict, PyValue key, PyValue value) {
  dict.growing_items().insert(dict.growing_items().end(), {key, value});
}

}  // namespace unquant
