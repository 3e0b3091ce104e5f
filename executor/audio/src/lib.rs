//! Sound files to mono samples at a model's rate.

#![forbid(unsafe_code)]
