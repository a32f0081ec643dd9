// Launches of the Ascend C kernels, which only queue work on `stream`.
#pragma once

#include "../shared/copies.h"
#include "../shared/layout.h"

// C linkage, since a pointer's qualifier differs between the two compilers that read this.
extern "C" void volley_batch_memcpy(const Copies* job, void* stream);
extern "C" void volley_lay_out_draft(const Layout* job, void* stream);
