// What this processor can run. Only the portable build is safe to ask.
#pragma once

#include <cerrno>
#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

// How many of library.py's INSTRUCTION_SETS, each of which needs those before it.
inline int count_instruction_sets() {
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return 2;
  if (!__builtin_cpu_supports("avx512vnni")) return 3;
  constexpr unsigned kBFloatTileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  unsigned a, b, c, features = 0;
  if (!__builtin_cpu_supports("avx512bf16")) return 4;
  __get_cpuid_count(7, 0, &a, &b, &c, &features);
  return 5 + ((features & kBFloatTileAndInt8) == kBFloatTileAndInt8);
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kDotProduct = 1 << 20, kInt8Matrices = 1 << 13;
  return getauxval(AT_HWCAP) & kDotProduct ? 2 + bool(getauxval(AT_HWCAP2) & kInt8Matrices) : 1;
#else
  return 1;
#endif
}

// On AMD's cores a bfloat16 dot product has twice the rate of float32. On Intel's it has half.
inline bool has_quick_bfloat_dot() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Linux lets a process use AMX's tiles once it has asked, in all its threads. Returns 0, or an errno.
inline int request_tiles() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) ? errno : 0;
#else
  return ENOSYS;
#endif
}
