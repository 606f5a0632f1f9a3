//! Weftlink's services between processes that share no job.
