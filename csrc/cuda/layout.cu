// The inputs of one drafter pass, a block for each request.
//
// A kernel cannot raise, so an index outside its tensor gives a row that is stored nowhere.
#include "common.h"

namespace volley {
namespace {

constexpr int kThreads = 128;

__global__ void lay_out_draft(Layout job) {
  const int64_t request = blockIdx.x;
  const int64_t start = job.query_start_loc[request];
  const int64_t count = least(job.query_start_loc[request + 1], job.num_rows) - start;
  const int64_t first = job.first_positions[request], kept = job.num_kept[request];
  const int64_t next = kept - job.shift;  // the row of the next token

  for (int64_t offset = threadIdx.x; start >= 0 && offset < count; offset += kThreads) {
    const int64_t row = start + offset, source = job.source_starts[request] + offset;
    int64_t token = offset == next ? job.next_tokens[request] : job.mask_token_id;
    if (offset < next && source >= 0 && source + job.shift < job.num_sources)
      token = job.source_ids[source + job.shift];
    const int64_t position = first + offset, column = position / job.block_size;
    int64_t slot = -1;
    if (position >= 0 && column < job.table_width)
      slot = job.block_table[request * job.table_stride + column] * job.block_size +
             position % job.block_size;
    job.input_ids[row] = token;
    job.positions[row] = position;
    job.source_rows[row] = offset < kept ? source : -1;
    job.slot_mapping[row] = slot;
  }
  for (int64_t depth = threadIdx.x; depth < job.num_drafts; depth += kThreads)
    job.sample_indices[request * job.num_drafts + depth] = start + least(next + depth, count - 1);
  if (threadIdx.x == 0) job.seq_lens[request] = first + count;
}

}  // namespace
}  // namespace volley

const char* volley_lay_out_draft(const Layout& layout, cudaStream_t stream) {
  return volley::launch(volley::lay_out_draft, layout.num_reqs, volley::kThreads, stream, layout);
}

const char* volley_probe() {
  cudaFuncAttributes attributes;
  return volley::describe(cudaFuncGetAttributes(&attributes, volley::lay_out_draft));
}
