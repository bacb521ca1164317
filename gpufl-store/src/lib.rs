//! gpufl's stored data: Arrow schemas, Parquet writing, reading and retention.
