// The C interface of the CPU kernels. plugin/ops/cpu/library.py mirrors it for ctypes.
//
// Python checks shapes and dtypes. The kernels check the indices stored inside tensors: a
// function that returns a string returns null on success, and otherwise what was wrong.
//
// Every kernel gives a row the same bits whatever rows it is batched with and however many threads
// run. To keep that true, let neither change the order in which a sum is taken.
#pragma once

#include <cstdint>

#define VOLLEY_API extern "C" __attribute__((visibility("default")))

enum DType : int64_t { kFloat32, kBFloat16, kFloat16 };
// In the order of FORMATS in plugin/ops/weight_formats.py.
enum Format : int64_t { kOriginal, kInt8, kInt4, kFloat8, kFloat4, kFineInt8 };

// A matrix of activations whose rows are contiguous.
struct Rows {
  void* data;
  DType dtype;
  int64_t count;
  int64_t width;
  int64_t stride;  // in elements
};

// A linear layer. `Packed` in plugin/ops/linear.py has the layouts.
struct Linear {
  const void* weights;
  const void* bias;  // [outputs] in the activations' dtype, or null
  Format format;
  int64_t outputs;
  int64_t streams;  // 1 or 4
  // The rest is for quantized weights.
  const char* scales;
  const int32_t* order;  // or null
  int64_t blocks;        // of 32 inputs
  int64_t group_blocks;  // the blocks that share a scale
  int64_t has_zeros;     // whether a scale is a float32 that holds a zero point, or a bfloat16
};

// The LoRA adapters of some of a layer's outputs, in the activations' dtype.
struct LowRank {
  const void* down;  // [num_slots, inputs, rank], or null if the inputs have been through it
  const void* up;    // [num_slots, rank, outputs]
  int64_t num_slots;
  int64_t rank;
  int64_t first_output;
  int64_t outputs;
};

// One layer's KV cache. A page holds one head of one block: its keys as [head_size, block_size],
// then its values as [block_size, head_size].
struct Cache {
  void* data;
  int64_t num_blocks;
  int64_t num_heads;
  int64_t block_size;
  int64_t head_size;
  int64_t block_stride;  // in elements
};

// The requests of one pass. A request's rows are the last of its seq_len tokens.
struct Batch {
  const int32_t* query_start_loc;  // [num_reqs + 1]
  const int32_t* seq_lens;         // [num_reqs]
  const int32_t* block_table;      // [num_reqs, table_width]
  int64_t num_reqs;
  int64_t table_width;
  int64_t table_stride;
};

struct Scoring {
  double scale;
  double soft_cap;  // 0 for none
  int64_t window;   // how many tokens a row sees, itself included; 0 for all
  int64_t causal;   // if 0, it also sees the rows after it, as far as the window reaches
  const float* sinks;  // [heads], or null: a score that takes its share of softmax, and has no value
};

// `StateBatch` in plugin/ops/recurrent.py.
struct StateBatch {
  const int32_t* query_start_loc;  // [num_reqs + 1]
  const int32_t* blocks;           // [num_reqs, width]
  const int32_t* resumes;          // [num_reqs]
  const int32_t* num_saved;        // [num_reqs]
  int64_t num_reqs;
  int64_t width;
};

struct DeltaLayer {
  const float* log_rate;    // [heads]
  const float* step_bias;   // [heads]
  const void* norm_weight;  // [value_size] in the activations' dtype
  int64_t key_size;
  int64_t value_size;
  double epsilon;
};

enum Operation : int64_t { kCopy, kNegate, kAdd, kSubtract, kMultiply };

// A tensor of four axes, the last of which is contiguous.
struct Operand {
  void* data;
  DType dtype;
  int64_t strides[3];  // in elements
};

// Only a copy may change the dtype. With one input, `b` is `a`.
struct Elementwise {
  Operation operation;
  int64_t shape[4];
  Operand out, a, b;
};

constexpr int kMostArguments = 8;

// A recorded call of a kernel. Each argument is its bits, or a structure's address.
struct Call {
  int64_t kernel;
  int64_t arguments[kMostArguments];
};

VOLLEY_API int64_t volley_instruction_level();
VOLLEY_API int64_t volley_best_streams();
VOLLEY_API int64_t volley_panel_width();
// How many of an output's weights sit side by side: 1 or 2.
VOLLEY_API int64_t volley_inputs_together(DType dtype);
VOLLEY_API void volley_set_threads(int64_t count);
// Gives the calling thread that many OpenMP threads, which sleep until it asks for 0.
VOLLEY_API void volley_hold_idle_threads(int64_t count);

// Lays a matrix out as `Linear` wants it, in its own dtype.
VOLLEY_API void volley_pack(void* weights, const Rows& matrix, int64_t streams);
// Rounds a matrix to 8 or 4 bits, in groups of up to 128 inputs. `codes` has its shape, and `scales`
// is [outputs, groups]. So is `zeros`, which is null for a zero point in the middle.
VOLLEY_API void volley_quantize(uint8_t* codes, float* scales, float* zeros, const Rows& matrix,
                                int64_t bits, int64_t group_size);
VOLLEY_API void volley_linear(const Rows& out, const Rows& x, const Linear& layer);
// `out` has an estimate of the product, in float32. In each row, the `num_panels` panels of outputs
// with the largest estimates get the product itself.
VOLLEY_API void volley_refine(const Rows& out, const Rows& x, const Linear& layer, int64_t num_panels);
// The other groups' matrices follow `first`, end to end. `starts` is [num_groups + 1].
VOLLEY_API const char* volley_grouped_linear(const Rows& out, const Rows& x, const Linear& first,
                                             const int64_t* starts, int64_t num_groups);
// `slots` has each row's adapter, or -1.
VOLLEY_API const char* volley_add_low_rank(const Rows& out, const Rows& x, const LowRank* parts,
                                           int64_t num_parts, const int64_t* slots);
VOLLEY_API void volley_rms_norm(const Rows& out, const Rows& x, const Rows* residual,
                                const void* weight, double epsilon, int64_t plus_one);
VOLLEY_API void volley_silu_and_mul(const Rows& out, const Rows& x);
VOLLEY_API const char* volley_rotary(const Rows& x, const int64_t* positions, const Rows& cos_sin,
                                     int64_t head_size);
VOLLEY_API const char* volley_write_kv(const Cache& cache, const Rows& key, const Rows& value,
                                       const int64_t* slot_mapping);
VOLLEY_API const char* volley_paged_attention(const Rows& out, const Rows& query,
                                              const Cache& cache, const Batch& batch,
                                              const Scoring& scoring);
// In these two, `states` has a row for each block.
VOLLEY_API const char* volley_causal_conv(const Rows& out, const Rows& x, const Rows& weight,
                                          const void* bias, int64_t with_silu, const Rows& states,
                                          const StateBatch& batch);
VOLLEY_API const char* volley_gated_delta_rule(const Rows& out, const Rows& qkv, const Rows& gate,
                                               const Rows& strength, const Rows& step,
                                               const DeltaLayer& layer, const Rows& states,
                                               const StateBatch& batch);
VOLLEY_API const char* volley_batch_memcpy(const int64_t* sources, const int64_t* destinations,
                                           const int64_t* sizes, int64_t count);
VOLLEY_API void volley_elementwise(const Elementwise& work);
// It stops at the first error.
VOLLEY_API const char* volley_replay(const Call* calls, int64_t count);
