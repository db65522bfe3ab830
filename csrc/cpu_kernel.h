#pragma once

#include "step.h"

namespace tadema {

enum class Isa : int { kPortable, kAvx2, kAvx512 };

Isa best_isa();

// Splits [begin, end) among some threads, and waits for them: torch_parallel_for's signature.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context),
                                void* context);

// Updates every row, in one parallel region, or on this thread if `parallel_for` is null. `bytes`
// is the total over the rows.
void run_on_cpu(const Rows& rows, int64_t bytes, const Job& job, ParallelFor parallel_for,
                int threads, Isa isa);

}  // namespace tadema
