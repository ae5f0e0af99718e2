// Stands in for runtime.cu in a build without the CUDA Toolkit.
#include "kernels/cuda/runtime.h"

namespace unquant::cuda {

std::unique_ptr<Runtime> open_runtime(int /*index*/) {
  throw Failure("CUDA is not built in; build with nvcc on the PATH and -Dcuda=enabled");
}

std::string device_name(int index) { return open_runtime(index)->name(); }

std::string toolkit_version() { return {}; }

}  // namespace unquant::cuda
