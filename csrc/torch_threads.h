// torch's own pool of threads, through its stable C interface. Linking an OpenMP of ours would
// start a second pool wherever it is not torch's, and Apple's Clang has none.
#pragma once

#include "cpu_kernel.h"

namespace tadema {

// Null if the torch that has been imported does not export it.
ParallelFor find_torch_parallel_for();

}  // namespace tadema
