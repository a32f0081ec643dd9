// The copies and the arithmetic that models do in torch between kernels, for a replay. Each result
// is rounded once from float32, so it has torch's bits.
#include "common.h"

namespace volley {
namespace {

template <class T>
T* line(const Operand& operand, int64_t i, int64_t j, int64_t k) {
  return static_cast<T*>(operand.data) + i * operand.strides[0] + j * operand.strides[1] +
         k * operand.strides[2];
}

template <class Out, class In, class Combine>
void apply(const Elementwise& work, Combine combine) {
  const int64_t width = work.shape[3];
  for (int64_t i = 0; i < work.shape[0]; ++i)
    for (int64_t j = 0; j < work.shape[1]; ++j)
      for (int64_t k = 0; k < work.shape[2]; ++k) {
        Out* out = line<Out>(work.out, i, j, k);
        const In *a = line<In>(work.a, i, j, k), *b = line<In>(work.b, i, j, k);
        if (work.operation == kCopy && std::is_same_v<Out, In>) {
          std::memmove(out, a, width * sizeof *out);
          continue;
        }
        for (int64_t at = 0; at < width; at += kLanes)
          store(out + at, combine(load(a + at, width - at), load(b + at, width - at)), width - at);
      }
}

}  // namespace
}  // namespace volley

void volley_elementwise(const Elementwise& work) {
  using namespace volley;
  with_float_type(work.a.dtype, [&](auto type) {
    using T = decltype(type);
    switch (work.operation) {
      case kNegate: return apply<T, T>(work, [](Vec a, Vec) { return -a; });
      case kAdd: return apply<T, T>(work, [](Vec a, Vec b) { return a + b; });
      case kSubtract: return apply<T, T>(work, [](Vec a, Vec b) { return a - b; });
      case kMultiply: return apply<T, T>(work, [](Vec a, Vec b) { return a * b; });
      case kCopy:
        with_float_type(work.out.dtype, [&](auto out) { apply<decltype(out), T>(work, [](Vec a, Vec) { return a; }); });
    }
  });
}
