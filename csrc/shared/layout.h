// What `lay_out_draft` writes for each request. Its torch reference says what the fields mean.
//
// A kernel cannot raise, so an index outside its tensor gives a row that is stored nowhere.
#pragma once

#include "common.h"

struct Layout {
  VOLLEY_GLOBAL int32_t* input_ids;
  VOLLEY_GLOBAL int64_t* positions;
  VOLLEY_GLOBAL int32_t* source_rows;
  VOLLEY_GLOBAL int64_t* slot_mapping;
  VOLLEY_GLOBAL int32_t* seq_lens;
  VOLLEY_GLOBAL int64_t* sample_indices;
  VOLLEY_GLOBAL const int32_t* query_start_loc;
  VOLLEY_GLOBAL const int64_t* first_positions;
  VOLLEY_GLOBAL const int32_t* source_ids;
  VOLLEY_GLOBAL const int32_t* source_starts;
  VOLLEY_GLOBAL const int32_t* num_kept;
  VOLLEY_GLOBAL const int64_t* next_tokens;
  VOLLEY_GLOBAL const int32_t* block_table;
  int64_t num_reqs, num_rows, num_sources, num_drafts;
  int64_t mask_token_id, shift, block_size, table_width, table_stride;
};

namespace volley {

// The functions take an offset from the request's first row.
struct RequestRows {
  const Layout& job;
  int64_t request, start, count, first_position, first_source, kept;

  VOLLEY_DEVICE RequestRows(const Layout& job, int64_t request)
      : job(job),
        request(request),
        start(job.query_start_loc[request]),
        count(start < 0 ? 0 : least(job.query_start_loc[request + 1], job.num_rows) - start),
        first_position(job.first_positions[request]),
        first_source(job.source_starts[request]),
        kept(job.num_kept[request]) {}

  VOLLEY_DEVICE int64_t position(int64_t offset) const { return first_position + offset; }

  VOLLEY_DEVICE int64_t source_row(int64_t offset) const {
    return offset < kept ? first_source + offset : -1;
  }

  VOLLEY_DEVICE int64_t token(int64_t offset) const {
    const int64_t next = kept - job.shift, source = first_source + offset;
    if (offset < next && source >= 0 && source + job.shift < job.num_sources)
      return job.source_ids[source + job.shift];
    return offset == next ? job.next_tokens[request] : job.mask_token_id;
  }

  VOLLEY_DEVICE int64_t slot(int64_t offset) const {
    const int64_t at = position(offset), column = at / job.block_size;
    if (at < 0 || column >= job.table_width) return -1;
    return job.block_table[request * job.table_stride + column] * job.block_size +
           at % job.block_size;
  }

  VOLLEY_DEVICE int64_t sample_index(int64_t depth) const {
    return start + least(kept - job.shift + depth, count - 1);
  }
};

}  // namespace volley
