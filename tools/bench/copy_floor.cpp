// The copy floor: what a conversion would cost if decoding were free. Reads every input byte once
// and writes files of the given sizes, with nothing in between. With --direct it is the device
// floor: both go past the page cache, with several transfers under way.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <memory>
#include <string>
#include <thread>
#include <vector>

namespace {

using u64 = std::uint64_t;

constexpr u64 cached_chunk_bytes = 256 << 10;  // Stays in cache from the read to the write.
constexpr u64 task_bytes = 4 << 20;
constexpr u64 sector_bytes = 4096;
constexpr u64 huge_page_bytes = 2 << 20;

struct Options {
  std::vector<std::string> inputs;
  std::string folder;
  std::vector<u64> sizes;
  unsigned threads = 2;
  bool direct = false;

  int flags() const { return direct ? O_DIRECT : 0; }
  u64 chunk_bytes() const { return direct ? task_bytes : cached_chunk_bytes; }

  /// Direct transfers are of whole sectors.
  u64 whole(u64 bytes) const {
    return direct ? (bytes + sector_bytes - 1) / sector_bytes * sector_bytes : bytes;
  }
};

void require(bool done, const char* action) {
  if (done) return;
  std::perror(action);
  std::_Exit(EXIT_FAILURE);
}

/// The input files, end to end.
class Input {
 public:
  explicit Input(const Options& options) : options_(options) {
    for (const std::string& path : options.inputs) {
      const int descriptor = open(path.c_str(), O_RDONLY | options.flags());
      require(descriptor >= 0, path.c_str());
      files_.push_back(
          {descriptor, size_, size_ + options.whole(std::filesystem::file_size(path))});
      size_ = files_.back().end;
    }
  }

  u64 size() const { return size_; }

  void read(u64 from, u64 to, char* chunk) const {
    for (const File& file : files_) {
      while (from < std::min(to, file.end)) {
        const u64 wanted = std::min({to - from, file.end - from, options_.chunk_bytes()});
        const ssize_t got = pread(file.descriptor, chunk, wanted, from - file.start);
        require(got > 0, "read");
        from += options_.whole(got);
      }
    }
  }

 private:
  struct File {
    int descriptor;
    u64 start;
    u64 end;
  };

  const Options& options_;
  std::vector<File> files_;
  u64 size_ = 0;
};

class Copy {
 public:
  explicit Copy(const Options& options) : options_(options), input_(options) {
    std::filesystem::create_directories(options.folder);
    for (const u64 size : options.sizes) {
      const std::string path = options.folder + "/" + std::to_string(outputs_.size());
      Output& output = outputs_.emplace_back();
      output.descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | options.flags(), 0666);
      require(output.descriptor >= 0, path.c_str());
      output.start = total_;
      output.size = options.whole(size);
      total_ += output.size;
      if (options.direct)
        require(fallocate(output.descriptor, 0, 0, output.size) == 0, "fallocate");
    }
  }

  /// Writers of one file queue on its lock, so threads share a file only when none is unstarted.
  void work() {
    const std::unique_ptr<void, decltype(&std::free)> memory(
        std::aligned_alloc(huge_page_bytes, task_bytes), std::free);
    require(memory != nullptr, "allocate");
    if (options_.direct) madvise(memory.get(), task_bytes, MADV_HUGEPAGE);
    char* chunk = static_cast<char*>(memory.get());
    std::fill_n(chunk, options_.chunk_bytes(), 0);
    for (size_t i = next_output_++; i < outputs_.size(); i = next_output_++) {
      fill(outputs_[i], chunk);
    }
    for (Output& output : outputs_) fill(output, chunk);
  }

 private:
  struct Output {
    int descriptor = -1;
    u64 start = 0;  ///< Among all the output's bytes.
    u64 size = 0;
    std::atomic<u64> claimed = 0;
    std::atomic<u64> written = 0;
  };

  /// The place in the input that is as far along as this place in the output.
  u64 input_offset(u64 output_offset) const {
    return options_.whole(
        static_cast<u64>(static_cast<__uint128_t>(output_offset) * input_.size() / total_));
  }

  void fill(Output& output, char* chunk) {
    const u64 chunk_bytes = options_.chunk_bytes();
    for (u64 start = 0; (start = output.claimed.fetch_add(task_bytes)) < output.size;) {
      const u64 end = std::min(start + task_bytes, output.size);
      for (u64 at = start; at < end; at += chunk_bytes) {
        const u64 bytes = std::min(chunk_bytes, end - at);
        input_.read(input_offset(output.start + at), input_offset(output.start + at + bytes),
                    chunk);
        require(pwrite(output.descriptor, chunk, bytes, at) == static_cast<ssize_t>(bytes),
                "write");
      }
      if (!options_.direct) continue;
      const u64 written = output.written += end - start;
      if (written == output.size) require(fsync(output.descriptor) == 0, "fsync");
    }
  }

  const Options& options_;
  Input input_;
  std::deque<Output> outputs_;
  u64 total_ = 0;
  std::atomic<size_t> next_output_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  Options options;
  CLI::App app("Reads files and writes others of the given sizes, decoding nothing");
  app.add_option("--inputs", options.inputs, "Files to read")->required();
  app.add_option("--folder", options.folder, "Where to write")->required();
  app.add_option("--sizes", options.sizes, "The bytes in each file written")->required();
  app.add_option("--threads", options.threads)->check(CLI::PositiveNumber);
  app.add_flag("--direct", options.direct, "Bypass the page cache, and sync each file at its end");
  CLI11_PARSE(app, argc, argv);

  Copy copy(options);
  std::vector<std::jthread> workers;
  workers.reserve(options.threads);
  for (unsigned i = 0; i < options.threads; ++i) workers.emplace_back([&] { copy.work(); });
}
