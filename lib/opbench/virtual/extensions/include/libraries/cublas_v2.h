// Enough of cuBLAS, where its headers are not installed, for torch's headers and common calls to compile.
// None of these functions ever runs, so their parameters and the constants' values do not matter.
#pragma once
#include <cuComplex.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <library_types.h>

typedef struct cublasContext* cublasHandle_t;

enum cublasStatus_t {
  CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_NOT_INITIALIZED, CUBLAS_STATUS_ALLOC_FAILED, CUBLAS_STATUS_INVALID_VALUE,
  CUBLAS_STATUS_ARCH_MISMATCH, CUBLAS_STATUS_MAPPING_ERROR, CUBLAS_STATUS_EXECUTION_FAILED,
  CUBLAS_STATUS_INTERNAL_ERROR, CUBLAS_STATUS_NOT_SUPPORTED, CUBLAS_STATUS_LICENSE_ERROR,
};
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C };
enum cublasFillMode_t { CUBLAS_FILL_MODE_LOWER, CUBLAS_FILL_MODE_UPPER };
enum cublasPointerMode_t { CUBLAS_POINTER_MODE_HOST, CUBLAS_POINTER_MODE_DEVICE };
enum cublasMath_t { CUBLAS_DEFAULT_MATH, CUBLAS_TENSOR_OP_MATH, CUBLAS_PEDANTIC_MATH, CUBLAS_TF32_TENSOR_OP_MATH };
enum cublasGemmAlgo_t { CUBLAS_GEMM_DEFAULT, CUBLAS_GEMM_DFALT, CUBLAS_GEMM_DEFAULT_TENSOR_OP, CUBLAS_GEMM_DFALT_TENSOR_OP };
enum cublasComputeType_t {
  CUBLAS_COMPUTE_16F, CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_16F, CUBLAS_COMPUTE_32F_FAST_16BF,
  CUBLAS_COMPUTE_32F_FAST_TF32, CUBLAS_COMPUTE_32F_PEDANTIC, CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_32I,
};

extern "C" {
const char* cublasGetStatusString(cublasStatus_t);
cublasStatus_t cublasCreate(...), cublasDestroy(...), cublasSetStream(...), cublasGetStream(...),
    cublasSetMathMode(...), cublasGetMathMode(...), cublasSetPointerMode(...), cublasSetWorkspace(...),
    cublasHgemm(...), cublasSgemm(...), cublasDgemm(...), cublasSgemmEx(...), cublasGemmEx(...),
    cublasHgemmBatched(...), cublasSgemmBatched(...), cublasDgemmBatched(...), cublasGemmBatchedEx(...),
    cublasHgemmStridedBatched(...), cublasSgemmStridedBatched(...), cublasDgemmStridedBatched(...),
    cublasGemmStridedBatchedEx(...), cublasSgemv(...), cublasDgemv(...), cublasSgeam(...), cublasSger(...),
    cublasSsyrk(...), cublasSaxpy(...), cublasSdot(...), cublasSscal(...), cublasSnrm2(...);
}
