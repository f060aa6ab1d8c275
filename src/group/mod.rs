//! The ranks of a job.
