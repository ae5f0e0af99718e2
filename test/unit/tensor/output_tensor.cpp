// Tensors made of several segments read as the same edit of plain arrays would.
#include "tensor/output_tensor.h"
#include "support/catch.h"
#include "support/reading.h"
#include "support/stored.h"

namespace unquant::test {
namespace {

constexpr u64 height = 5;
constexpr u64 width = 40;

/// Matrix m holds 1000 * m + its flat index.
struct Matrices {
  static TensorData matrix(u64 m) {
    return {std::to_string(m),
            DType::F32,
            {height, width},
            raw_bytes(ramp(height * width, 1000.0F * static_cast<float>(m)))};
  }
  Stored stored{{matrix(0), matrix(1), matrix(2), matrix(3)}};

  OutputTensor at(u64 m) const { return OutputTensor(stored[std::to_string(m)]); }

  /// `source_of(i)` gives the matrix, the row and the column that flat position i comes from.
  static void check(const OutputTensor& tensor, const auto& source_of) {
    std::vector<float> expected(element_count(tensor.shape));
    for (u64 i = 0; i < expected.size(); ++i) {
      const std::array<u64, 3> source = source_of(i);
      expected[i] = static_cast<float>(1000 * source[0] + source[1] * width + source[2]);
    }
    REQUIRE(tensor.units() == expected.size());
    for (const u64 memory : {u64{4}, u64{28}, u64{400}, MiB}) {
      CAPTURE(memory);
      CHECK(read_floats(tensor, limits_for(memory)) == expected);
    }
  }
};

using Source = std::array<u64, 3>;

TEST_CASE_METHOD(Matrices, "a slice is a range of rows") {
  check(slice_of(at(1), 2 * width, {2, width}), [](u64 i) {
    return Source{1, 2 + i / width, i % width};
  });
}

TEST_CASE_METHOD(Matrices, "a dense tensor can be transposed") {
  check(transpose(at(2)), [](u64 i) { return Source{2, i % height, i / height}; });
}

TEST_CASE_METHOD(Matrices, "concatenating stacks matrices") {
  const OutputTensor stack = concatenate({at(0), at(1), at(2)}, "stack", {3, height, width});
  CHECK(stack.can_be_copied_as(DType::F32));
  CHECK(stack.parts().size() == 3);
  check(stack, [](u64 i) { return Source{i / width / height, i / width % height, i % width}; });
}

TEST_CASE_METHOD(Matrices, "interleaving alternates rows") {
  check(interleave({at(0), at(1)}, width, "rows", {2 * height, width}), [](u64 i) {
    return Source{i / width % 2, i / width / 2, i % width};
  });
}

TEST_CASE_METHOD(Matrices,
                 "experts fuse with their halves transposed, side by side or alternating") {
  const u64 run = GENERATE(as<u64>(), 1, height);
  const auto expert = [&](u64 e) {
    return interleave({transpose(at(2 * e)), transpose(at(2 * e + 1))}, run, "",
                      {width, 2 * height});
  };
  check(concatenate({expert(0), expert(1)}, "experts", {2, width, 2 * height}), [&](u64 i) {
    const u64 column = i % (2 * height);
    return Source{i / (2 * height * width) * 2 + column / run % 2,
                  run == 1 ? column / 2 : column % height, i / (2 * height) % width};
  });
}

}  // namespace
}  // namespace unquant::test
