// The types that torch's headers name, where the library's headers are not installed.
#pragma once
#include "cublas_v2.h"

typedef struct cublasLtContext* cublasLtHandle_t;
