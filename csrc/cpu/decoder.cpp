// Every layer of a Llama decoder in one call. A small model would otherwise spend as long in
// Python as in its kernels. It only chains the other kernels, so the bits are theirs.
#include "common.h"

using namespace volley;

namespace {

Rows temporary(Scratch& scratch, const Rows& like, int64_t width) {
  return {scratch.get<char>(like.count * width * element_size(like)), like.dtype, like.count, width,
          width};
}

}  // namespace

const char* volley_decoder(const Rows& hidden, const Rows& residual, const int64_t* positions,
                           const DecoderLayer* layers, const Batch* const* batches,
                           const int64_t* const* slot_mappings, int64_t num_layers,
                           const int64_t* adapter_slots) {
  thread_local Scratch wide, narrow;
  const char* adapter_error = nullptr;
  const auto project = [&](const Rows& out, const Rows& x, const Projection& layer) {
    volley_linear(out, x, layer.linear);
    if (adapter_slots && layer.num_parts && !adapter_error)
      adapter_error = volley_add_low_rank(out, x, layer.parts, layer.num_parts, adapter_slots);
  };
  for (int64_t i = 0; i < num_layers; ++i) {
    const DecoderLayer& layer = layers[i];
    const int64_t kv_width = layer.cache.num_heads * layer.cache.head_size;
    const int64_t query_width = layer.qkv.linear.outputs - 2 * kv_width;

    const Rows qkv = temporary(wide, hidden, layer.qkv.linear.outputs);
    const Rows attended = temporary(narrow, hidden, query_width);
    volley_rms_norm(hidden, hidden, &residual, layer.attention_norm, layer.epsilon, false);
    project(qkv, hidden, layer.qkv);
    if (const char* error = volley_rotary(columns(qkv, 0, query_width + kv_width), positions,
                                          layer.cos_sin, layer.cache.head_size))
      return error;
    if (const char* error =
            volley_write_kv(layer.cache, columns(qkv, query_width, kv_width),
                            columns(qkv, query_width + kv_width, kv_width), slot_mappings[i]))
      return error;
    if (const char* error = volley_paged_attention(attended, columns(qkv, 0, query_width),
                                                   layer.cache, *batches[i], layer.scoring))
      return error;
    project(hidden, attended, layer.attention_out);

    const Rows gate_up = temporary(wide, hidden, layer.gate_up.linear.outputs);
    const Rows activated = temporary(narrow, hidden, gate_up.width / 2);
    volley_rms_norm(hidden, hidden, &residual, layer.mlp_norm, layer.epsilon, false);
    project(gate_up, hidden, layer.gate_up);
    volley_silu_and_mul(activated, gate_up);
    project(hidden, activated, layer.down);
  }
  return adapter_error;
}
