// The types that torch's headers name, where the library's headers are not installed.
#pragma once
#include "cusolver_common.h"

typedef struct cusolverDnContext* cusolverDnHandle_t;
