// What this CPU can run, and on how many threads.
#include <omp.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "api.h"

#if defined(__x86_64__)
// Linux lets a process use AMX only once it has asked.
static bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  constexpr unsigned kTilesAndBFloat16 = 1 << 24 | 1 << 22;
  unsigned features, unused;
  __cpuid_count(7, 0, unused, unused, unused, features);
  return (features & kTilesAndBFloat16) == kTilesAndBFloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// 0 for the portable build, 1 for AVX2, 2 for AVX-512, 3 for that with VNNI, 4 with bfloat16 too, and
// 5 with AMX. Call it in the portable build, before any kernel.
int64_t volley_instruction_level() {
#if defined(__x86_64__)
  // No CPU has AVX2 without F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx512) return 1;
  if (!__builtin_cpu_supports("avx512vnni")) return 2;
  if (!__builtin_cpu_supports("avx512bf16")) return 3;
  if (may_use_amx()) return 5;
  // AVX-512's bfloat16 product has been measured to beat float32's only on AMD's cores.
  return __builtin_cpu_is("amd") ? 4 : 3;
#else
  return 0;
#endif
}

// For unquantized weights, one is faster on Zen 5, and four on Zen 3, Zen 4 and Ice Lake.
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

void volley_hold_idle_threads(int64_t count) {
  if (count == 0) return void(omp_pause_resource_all(omp_pause_soft));
#pragma omp parallel num_threads(count + 1)
  {
#pragma omp barrier  // An empty region would be optimised away.
  }
}
