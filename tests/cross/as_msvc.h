// Read before a source file, this makes Clang take MSVC's branches, and refuse GCC's extensions.
// The system's own headers still need those, so they come first.
#include <fcntl.h>
#include <io.h>
#include <windows.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#undef __GNUC__
#undef __clang__
#undef __x86_64__
#undef __forceinline
#undef __declspec
#pragma GCC poison __attribute__ asm typeof __builtin_prefetch __builtin_islessgreater
