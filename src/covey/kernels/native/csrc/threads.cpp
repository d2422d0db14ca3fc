#include "threads.h"

OpenMP openmp;

EXPORT void use_openmp(decltype(OpenMP::parallel) parallel, decltype(OpenMP::max_threads) max_threads) {
    openmp = {parallel, max_threads};
}
