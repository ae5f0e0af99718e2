#include "formats/weight.h"

namespace unquant::gguf {

Family family() { return {}; }

}  // namespace unquant::gguf
