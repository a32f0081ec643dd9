// Runs a recorded list of kernel calls. A small model would otherwise spend longer in Python than
// in its kernels.
#include <utility>

#include "common.h"

namespace {

template <class T>
T from_word(int64_t word) {
  if constexpr (std::is_reference_v<T>) return *reinterpret_cast<std::remove_reference_t<T>*>(word);
  else return volley::read<T>(&word);
}

template <class Result, class... Types, size_t... Index>
const char* call_with(Result (*kernel)(Types...), const int64_t* words, std::index_sequence<Index...>) {
  static_assert(sizeof...(Types) <= kMostArguments && ((sizeof(Types) >= sizeof *words) && ...));
  if constexpr (std::is_void_v<Result>) return kernel(from_word<Types>(words[Index])...), nullptr;
  else return kernel(from_word<Types>(words[Index])...);
}

template <class Result, class... Types>
constexpr auto indices_of(Result (*)(Types...)) {
  return std::index_sequence_for<Types...>{};
}

template <auto Kernel>
const char* call(const int64_t* words) {
  return call_with(Kernel, words, indices_of(Kernel));
}

// In the order of REPLAYED in plugin/ops/cpu/library.py.
constexpr const char* (*kKernels[])(const int64_t*) = {
    call<volley_linear>, call<volley_grouped_linear>, call<volley_add_low_rank>, call<volley_rms_norm>,
    call<volley_silu_and_mul>, call<volley_rotary>, call<volley_write_kv>, call<volley_paged_attention>,
    call<volley_causal_conv>, call<volley_gated_delta_rule>, call<volley_elementwise>, call<volley_refine>};

}  // namespace

const char* volley_replay(const Call* calls, int64_t count) {
  for (const Call* it = calls; it < calls + count; ++it)
    if (const char* error = kKernels[it->kernel](it->arguments)) return error;
  return nullptr;
}
