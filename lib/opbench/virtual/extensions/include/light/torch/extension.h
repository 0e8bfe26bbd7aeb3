// The part of torch/extension.h that most extensions use, which compiles in two thirds of the time.
// A source that does not compile with it is compiled again with torch's own.
#pragma once
#include <math.h>
#include <stdlib.h>
#include <torch/cuda.h>
#include <torch/types.h>
#include <torch/version.h>

#if defined(OPBENCH_BINDS_TO_PYTHON) || defined(PYBIND11_VERSION_MAJOR)
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#else
// pybind11 without torch's conversions would compile, and then refuse tensors.
#pragma GCC poison PYBIND11_VERSION_MAJOR
#endif
