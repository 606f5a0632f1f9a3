//! Resharding.
