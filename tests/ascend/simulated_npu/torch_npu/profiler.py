"""Torch's profiler under torch_npu's names. It sees only the CPU, where the work is done."""

import enum

import torch.profiler

dynamic_profile = None
ProfilerActivity = enum.Enum("ProfilerActivity", ["CPU", "NPU"])


def tensorboard_trace_handler(dir_name=None, worker_name=None):
    return torch.profiler.tensorboard_trace_handler(dir_name, worker_name)


def profile(*, activities, on_trace_ready, record_shapes, profile_memory, with_modules, with_flops):
    assert ProfilerActivity.NPU in activities
    on_cpu = [torch.profiler.ProfilerActivity.CPU]
    return torch.profiler.profile(activities=on_cpu, on_trace_ready=on_trace_ready)
