//! Queries over gpufl's store, and their renderings.
