// The types that torch's headers name, where the library's headers are not installed.
#pragma once

typedef struct cusparseContext* cusparseHandle_t;
enum cusparseStatus_t { CUSPARSE_STATUS_SUCCESS };
