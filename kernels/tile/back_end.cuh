// A back end gives `kThreads`, `run_block`, a `Consumer` and the products. They differ in nothing else.
#pragma once
#if BACK_END == 90
#include "tile/sm90/consumer.cuh"
#else
#include "tile/sm80/consumer.cuh"
#endif
