// The inputs of one drafter pass, a block for each request.
#include "common.h"

namespace volley {
namespace {

constexpr int kThreads = 128;

__global__ void lay_out_draft(Layout job) {
  const RequestRows rows(job, blockIdx.x);
  for (int64_t offset = threadIdx.x; offset < rows.count; offset += kThreads) {
    const int64_t row = rows.start + offset;
    job.input_ids[row] = rows.token(offset);
    job.positions[row] = rows.position(offset);
    job.source_rows[row] = rows.source_row(offset);
    job.slot_mapping[row] = rows.slot(offset);
  }
  for (int64_t depth = threadIdx.x; depth < job.num_drafts; depth += kThreads)
    job.sample_indices[rows.request * job.num_drafts + depth] = rows.sample_index(depth);
  if (threadIdx.x == 0) job.seq_lens[rows.request] = rows.position(rows.count);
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
