// For LD_PRELOAD: the folder $FULL_DISK is full while it holds a file named `ballast`. Needs no privileges.
#include <dlfcn.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

static bool is_full(const char* path) {
  const char* folder = getenv("FULL_DISK");
  if (!folder || strncmp(path, folder, strlen(folder))) return false;
  char ballast[4096];
  snprintf(ballast, sizeof ballast, "%s/ballast", folder);
  return access(ballast, F_OK) == 0;
}

extern "C" ssize_t write(int descriptor, const void* data, size_t size) {
  static auto real = reinterpret_cast<decltype(&write)>(dlsym(RTLD_NEXT, "write"));
  char link[64], path[4096] = {};
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  if (readlink(link, path, sizeof path - 1) < 0 || !is_full(path)) return real(descriptor, data, size);
  errno = ENOSPC;
  return -1;
}

extern "C" int statvfs64(const char* path, struct statvfs64* info) noexcept {
  static auto real = reinterpret_cast<decltype(&statvfs64)>(dlsym(RTLD_NEXT, "statvfs64"));
  int result = real(path, info);
  if (is_full(path)) info->f_bfree = info->f_bavail = 0;
  return result;
}
