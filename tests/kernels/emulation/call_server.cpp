// Calls a library's functions for tests/kernels/on_arm.py, on memory that the two share.
//
//     call_server LIBRARY FILE ADDRESS SIZE
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#ifndef __aarch64__
#error "This relies on aarch64, which passes eight integers and the first double in registers of their own."
#endif

using Word = int64_t;
using Function = Word (*)(Word, Word, Word, Word, Word, Word, Word, Word, double);

struct Request {
  char name[32];
  Word words[8];
  double number;
  Word returns_text;
};

struct Reply {
  Word result;
  char text[128];
};

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  void* address = reinterpret_cast<void*>(std::atoll(argv[3]));
  const int file = open(argv[2], O_RDWR);
  if (mmap(address, std::atoll(argv[4]), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != address)
    return std::perror("mmap"), 1;
  for (Request request; std::fread(&request, sizeof request, 1, stdin);) {
    const auto function = reinterpret_cast<Function>(dlsym(library, request.name));
    const Word* w = request.words;
    Reply reply = {function(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], request.number), {}};
    if (request.returns_text && reply.result)
      std::strncpy(reply.text, reinterpret_cast<const char*>(reply.result), sizeof reply.text - 1);
    std::fwrite(&reply, sizeof reply, 1, stdout);
    std::fflush(stdout);
  }
}
