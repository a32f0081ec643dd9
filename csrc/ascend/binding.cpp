// `torch.ops.volley_ascend`. A launch joins torch_npu's task queue, so it keeps its place among
// torch's own operators without waiting for them.
//
// plugin/ops/arguments.py checks the tensors, and lists each job's fields in order.
#include <torch/library.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>
#include <torch_npu/csrc/framework/OpCommand.h>

#include <cstring>

#include "api.h"

namespace {

template <class Job, void (*kLaunch)(const Job*, void*)>
void enqueue(at::TensorList tensors, at::IntArrayRef sizes) {
  std::vector<int64_t> fields;
  for (const at::Tensor& tensor : tensors) fields.push_back(int64_t(tensor.data_ptr()));
  fields.insert(fields.end(), sizes.begin(), sizes.end());
  TORCH_CHECK(fields.size() * sizeof(int64_t) == sizeof(Job), "wrong number of fields");
  Job job;
  std::memcpy(&job, fields.data(), sizeof(Job));
  void* stream = c10_npu::getCurrentNPUStream().stream(/*need_empty=*/false);
  at_npu::native::OpCommand::RunOpApi("volley", [job, stream] {
    kLaunch(&job, stream);
    return 0;
  });
}

}  // namespace

TORCH_LIBRARY(volley_ascend, m) {
  m.def("batch_memcpy(Tensor(a!)[] tensors, int[] sizes) -> ()");
  m.def("lay_out_draft(Tensor(a!)[] tensors, int[] sizes) -> ()");
}

TORCH_LIBRARY_IMPL(volley_ascend, PrivateUse1, m) {
  m.impl("batch_memcpy", enqueue<Copies, volley_batch_memcpy>);
  m.impl("lay_out_draft", enqueue<Layout, volley_lay_out_draft>);
}
