// Calls a build of the kernels for a process of another architecture: see foreign_builds.py.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  void* shared = mmap(nullptr, std::atol(arguments[3]), PROT_READ | PROT_WRITE, MAP_SHARED, open(arguments[2], O_RDWR), 0);
  std::printf("%ld\n", (long)shared), std::fflush(stdout);
  char name[100];
  for (long a, b, c; std::scanf("%99s %ld %ld %ld", name, &a, &b, &c) == 4; std::fflush(stdout)) {
    long result = ((long (*)(long, long, long))dlsym(library, name))(a, b, c);
    if (std::strcmp(name, "upwell_run")) std::printf("%ld\n", result);
    else std::puts(result ? (const char*)result : "");
  }
}
