"""The engines that run a whole direction in one or two kernels, and store nothing per entry."""
