// The few CUDA runtime calls that the decoder makes. Tests put a double behind this interface.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "kernels/slice.h"

namespace unquant::cuda {

/// Any failed call. The message gives the reason in a user's terms.
class Failure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The output of one launch, where memory allows. It dwarfs the cost of launching.
inline constexpr u64 ideal_chunk_bytes = 4 * MiB;

/// One kernel launch; every pointer is a device pointer.
struct Launch {
  Slice slice;
  Rect rect;
  DType dtype;
  void* out;
  u32* non_finite;  ///< Set to 1 if any value written is not finite, else left alone.
};

using Stream = void*;

/// One device. Any thread may call it. Releasing never throws.
class Runtime {
 public:
  Runtime() = default;
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  virtual ~Runtime() = default;

  virtual std::string name() = 0;

  virtual void* allocate(u64 bytes) = 0;
  virtual void release(void* memory) noexcept = 0;
  virtual void pin(void* memory, u64 bytes) = 0;
  virtual void unpin(void* memory) noexcept = 0;
  virtual Stream create_stream() = 0;
  virtual void destroy_stream(Stream stream) noexcept = 0;

  // These only queue work. It is done when `wait` returns.
  virtual void upload(void* device, const void* host, u64 bytes, Stream stream) = 0;
  virtual void download(void* host, const void* device, u64 bytes, Stream stream) = 0;
  virtual void clear(void* device, u64 bytes, Stream stream) = 0;
  virtual void launch(const Launch& launch, Stream stream) = 0;

  virtual void wait(Stream stream) = 0;
};

/// Starts the driver. Throws `Failure` if device `index` cannot be used.
std::unique_ptr<Runtime> open_runtime(int index);

/// Asks the driver without creating a context, which would take seconds and the GPU's memory.
/// Throws as `open_runtime` does.
std::string device_name(int index);

/// The toolkit that this program was built with, such as "13.0"; empty if none.
std::string toolkit_version();

}  // namespace unquant::cuda
