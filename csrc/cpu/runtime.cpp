// What this CPU can run, and on how many threads.
#include <omp.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "api.h"

// 0 for the portable build, 1 for AVX2, 2 for AVX-512, 3 for that with VNNI, and 4 with bfloat16 too.
// Call it in the portable build.
int64_t volley_instruction_level() {
#if defined(__x86_64__)
  // No CPU has AVX2 without F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx512) return 1;
  if (!__builtin_cpu_supports("avx512vnni")) return 2;
  // The bfloat16 product has been measured to beat float32's only on AMD's cores.
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd") ? 4 : 3;
#else
  return 0;
#endif
}

// One is faster on Zen 5, and four on Zen 3, Zen 4 and Ice Lake.
int64_t volley_best_streams() {
#if defined(__x86_64__)
  constexpr unsigned kZen5 = 26;
  unsigned version, unused;
  __cpuid(1, version, unused, unused, unused);
  const unsigned family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
  if (__builtin_cpu_is("amd") && family >= kZen5) return 1;
#endif
  return 4;
}

void volley_set_threads(int64_t count) { omp_set_num_threads(count); }
