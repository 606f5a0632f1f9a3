//! Finds and authenticates the ranks of a Weftlink job.
