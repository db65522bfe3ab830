// Compilers do not vectorise conversions of fp16, so each instruction set names its own. They
// convert kLanes elements at any address, and round to nearest.
#pragma once

#include "average.h"

#if defined(TADEMA_X86_VECTORS)
// clang-format off
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own header
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#ifdef _MSC_VER  // before version 19, clang-cl leaves out the sets that the whole file may not use
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <f16cintrin.h>
#include <avx512fintrin.h>
#include <avx512vlintrin.h>
#include <avx512bwintrin.h>
#include <avx512dqintrin.h>
#include <avx512vlbwintrin.h>
#endif
// clang-format on
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace tadema {

#ifdef __aarch64__
struct BaselineFloat16 {
  static constexpr int kLanes = 4;
  static constexpr bool kAverages = false;

  static TADEMA_INLINE void widen(float* to, const char* from) {
    const uint8x8_t bytes = vld1_u8(reinterpret_cast<const uint8_t*>(from));
    vst1q_f32(to, vcvt_f32_f16(vreinterpret_f16_u8(bytes)));
  }
  static TADEMA_INLINE void narrow(char* to, const float* from) {
    vst1_u8(reinterpret_cast<uint8_t*>(to), vreinterpret_u8_f16(vcvt_f16_f32(vld1q_f32(from))));
  }
};
#else
// No instructions: element.h converts one element at a time, by integer arithmetic.
struct BaselineFloat16 {
  static constexpr int kLanes = 0;
  static constexpr bool kAverages = false;
};
#endif

#ifdef TADEMA_X86_VECTORS
#define TADEMA_AVX2 __attribute__((target("avx2,f16c")))
#define TADEMA_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))

struct Avx2Float16 {
  static constexpr int kLanes = 8;
  static constexpr bool kAverages = false;

  TADEMA_AVX2 static void widen(float* to, const char* from) {
    _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)));
  }
  TADEMA_AVX2 static void narrow(char* to, const float* from) {
    _mm_storeu_si128((__m128i*)to,
                     _mm256_cvtps_ph(_mm256_loadu_ps(from), _MM_FROUND_TO_NEAREST_INT));
  }
};

struct Avx512Float16 {
  static constexpr int kLanes = 16;
  static constexpr bool kAverages = true;

  TADEMA_AVX512 static void widen(float* to, const char* from) {
    _mm512_storeu_ps(to, load<Float16>(from, 0));
  }
  TADEMA_AVX512 static void narrow(char* to, const float* from) {
    _mm256_storeu_si256((__m256i*)to,
                        _mm512_cvtps_ph(_mm512_loadu_ps(from), _MM_FROUND_TO_NEAREST_INT));
  }

  // Average's bits, for whole packs from `begin` on. Returns where it stopped. This loop is limited
  // by arithmetic, and the compiler's own takes a third longer.
  template <class Param>
  TADEMA_AVX512 static int64_t average(const Average<Float16, Param> op, int64_t begin, int64_t end,
                                       char* shadow, const char* param) {
    constexpr int kVectors = 4, kPack = kVectors * kLanes;
    if (op.from_param || end - begin < kPack) return begin;
    const Words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Words keys = op.key + (lanes + uint32_t(begin)) * kNoiseStride;
    __m512 s[kVectors], p[kVectors];
    for (int k = 0; k < kVectors; ++k) {
      s[k] = load<Float16>(shadow, begin + k * kLanes),
      p[k] = load<Param>(param, begin + k * kLanes);
    }
    for (; end - begin >= kPack; begin += kPack) {
      // Converting a pack ahead shortens the chain that the processor must overlap.
      const int64_t next = end - begin >= 2 * kPack ? begin + kPack : begin;
      __m512 moved[kVectors], target[kVectors];
      __mmask16 takes_param[kVectors];
#pragma GCC unroll 4
      for (int k = 0; k < kVectors; ++k) {
        const __m512 gap = p[k] - s[k];
        const __m512 ulp = __m512(Words(s[k] * op.dither.to_ulp) & kSignAndExponent);
        // The dither's product is exact, so fusing it changes no bit.
        moved[k] = s[k] + _mm512_fmadd_ps(ulp, _mm512_set1_ps(op.dither.fraction), gap * op.factor);
        takes_param[k] = _mm512_fpclass_ps_mask(gap, kZeroInfinityOrNan);
        target[k] = p[k];
        s[k] = load<Float16>(shadow, next + k * kLanes),
        p[k] = load<Param>(param, next + k * kLanes);
      }
#pragma GCC unroll 4
      for (int k = 0; k < kVectors; ++k, keys += kLanes * kNoiseStride) {
        const int64_t i = begin + k * kLanes;
        const Words noise = ((keys ^ keys >> 15) * kNoiseMixer) >> 19;
        __m256i result;
        if constexpr (std::is_same_v<Param, Float16>) {
          result = _mm256_mask_mov_epi16(round_in_range(moved[k], noise), takes_param[k],
                                         halves(param, i));
        } else {
          const __m512 x = _mm512_mask_mov_ps(moved[k], takes_param[k], target[k]);
          const __mmask16 outside =
              _mm512_cmp_ps_mask(_mm512_abs_ps(x), _mm512_set1_ps(65504), _CMP_NLE_UQ);
          result =
              _mm512_mask_cvtps_ph(round_in_range(x, noise), outside, x, _MM_FROUND_TO_NEAREST_INT);
        }
        _mm256_storeu_si256((__m256i*)(shadow + 2 * i), result);
      }
    }
    return begin;
  }

 private:
  typedef uint32_t Words __attribute__((vector_size(64)));
  static constexpr int kZeroInfinityOrNan = 0x9f;

  TADEMA_AVX512 static __m256i halves(const char* array, int64_t i) {
    return _mm256_loadu_si256((const __m256i*)(array + 2 * i));
  }

  template <class T>
  TADEMA_AVX512 static __m512 load(const char* array, int64_t i) {
    if constexpr (std::is_same_v<T, float>) return _mm512_loadu_ps(array + 4 * i);
    // Clang 14 would carry the plain conversion's input around a loop one element at a time.
    return _mm512_cvt_roundph_ps(halves(array, i), _MM_FROUND_NO_EXC);
  }

  // As in element.h, but the conversion drops the low bits, and the lift comes off after it.
  TADEMA_AVX512 static __m256i round_in_range(__m512 x, Words noise) {
    const __mmask16 subnormal =
        _mm512_cmp_ps_mask(_mm512_abs_ps(x), _mm512_set1_ps(0x1p-14f), _CMP_LT_OQ);
    const __m512 lift = __m512((Words(x) & ~kMagnitude) | kFloat16MinNormal);
    const __m512 noisy = __m512(Words(_mm512_mask_add_ps(x, subnormal, x, lift)) + noise);
    const __m256i lifted = _mm512_cvtps_ph(noisy, _MM_FROUND_TO_ZERO);
    return _mm256_mask_sub_epi16(lifted, subnormal, lifted, _mm256_set1_epi16(0x0400));
  }
};
#endif

}  // namespace tadema
