// Python's pickles, read as data.
//
// A pickle is a program for a stack machine that rebuilds objects, and Python calls whatever
// function it names. Here a call only becomes a record of the function's name and its arguments, so
// nothing is ever executed. Protocols 2 to 5 are read; CPython's Lib/pickletools.py defines them.
#pragma once

#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/shape.h"

namespace unquant {

inline constexpr u64 max_pickle_bytes = 100'000'000;

/// A Python value. It points into its `Pickle`. A question about another kind of value than its own
/// gets an empty answer, so a path through a file's objects needs checking only at its end.
class PyValue {
 public:
  enum class Kind : u8 {
    none,
    boolean,
    integer,
    text,
    tuple,   ///< Also a `torch.Size`.
    list,    ///< Also a set.
    dict,    ///< Also an `OrderedDict`.
    global,  ///< A class or a function, by name.
    record,  ///< What a call would have made.
    stored,  ///< A persistent id, which names data outside the pickle.
    other,   ///< A float, bytes or a huge integer.
  };

  PyValue() = default;
  static PyValue of_count(u64 count) { return {Kind::integer, static_cast<i64>(count)}; }

  bool is(Kind kind) const { return kind_ == kind; }

  /// Of an integer or a boolean.
  std::optional<i64> integer() const;
  /// Of an integer that is not negative.
  std::optional<u64> count() const;
  /// Of a tuple or a list of at most `max_rank` counts.
  std::optional<Shape> counts() const;
  std::string_view text() const;

  /// Of a tuple, a list or a persistent id. A dict's keys and values take turns.
  std::span<const PyValue> items() const;
  PyValue item(size_t index) const { return index < items().size() ? items()[index] : PyValue(); }

  /// The value of a dict's key, or of a record's attribute.
  PyValue operator[](std::string_view key) const;

  /// Of a global, or of the function or class that made a record.
  std::string_view module() const { return callee().parts(0).text(); }
  std::string_view name() const { return callee().parts(1).text(); }
  PyValue arguments() const { return is(Kind::record) ? parts(1) : PyValue(); }
  PyValue state() const { return is(Kind::record) ? parts(2) : PyValue(); }

  /// The same for all references to one container.
  const void* identity() const { return address_; }

 private:
  friend class Pickle;
  friend class Unpickler;
  using Items = std::pmr::vector<PyValue>;

  PyValue(Kind kind, i64 number) : kind_(kind), number_(number) {}
  PyValue(Kind kind, const void* address, size_t size)
      : kind_(kind), size_(static_cast<u32>(size)), address_(address) {}

  PyValue callee() const;
  PyValue parts(size_t index) const;
  Items& growing_items() const { return *static_cast<Items*>(const_cast<void*>(address_)); }

  Kind kind_ = Kind::none;
  u32 size_ = 0;
  union {
    i64 number_;
    const void* address_ = nullptr;
  };
};

class Pickle {
 public:
  /// Reads the pickle that `text` starts with. Throws `Error` about `file` if it is malformed.
  Pickle(std::string text, const std::string& file);

  /// False if the text ended first. It has no root then.
  bool is_whole() const { return length_ > 0; }
  u64 length() const { return length_; }
  PyValue root() const { return root_; }
  std::span<const PyValue> persistent_ids() const { return persistent_ids_; }

  // For a caller that arranges the values in another way. They last as long as the pickle does.
  PyValue new_dict();
  static void add_member(PyValue dict, PyValue key, PyValue value);

 private:
  friend class Unpickler;

  PyValue new_container(PyValue::Kind kind);

  std::unique_ptr<const std::string> text_;
  std::unique_ptr<std::pmr::monotonic_buffer_resource> memory_;
  PyValue root_;
  std::vector<PyValue> persistent_ids_;
  u64 length_ = 0;
};

}  // namespace unquant
