// What GCC, Clang, MSVC and nvcc spell differently. The rest is standard C++17.
#pragma once

// clang-cl has GCC's extensions too, but does not define __GNUC__.
#if defined(__GNUC__) || defined(__clang__)
#define TADEMA_GNU_EXTENSIONS
#endif

#if defined(__CUDACC__)
#define TADEMA_INLINE __host__ __device__ __forceinline__
#define TADEMA_LAMBDA
#elif defined(TADEMA_GNU_EXTENSIONS)
#define TADEMA_INLINE inline __attribute__((always_inline))
// A lambda that is left out of line is compiled for the portable instruction set alone.
#define TADEMA_LAMBDA __attribute__((always_inline))
#else
#define TADEMA_INLINE __forceinline
#define TADEMA_LAMBDA
#endif

#ifdef TADEMA_GNU_EXTENSIONS
#define TADEMA_NOINLINE __attribute__((noinline))
#define TADEMA_PREFETCH(address) __builtin_prefetch(address)
#else
#define TADEMA_NOINLINE __declspec(noinline)
#define TADEMA_PREFETCH(address) void(address)
#endif

// MSVC cannot compile one function for another instruction set, so it gets the portable code alone.
#if defined(TADEMA_GNU_EXTENSIONS) && defined(__x86_64__)
#define TADEMA_X86_VECTORS
#endif
