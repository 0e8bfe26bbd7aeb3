// The types that torch's headers name, where the library's headers are not installed.
#pragma once

enum cusolverStatus_t { CUSOLVER_STATUS_SUCCESS };
