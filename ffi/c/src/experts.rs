//! Dispatch of tokens to experts.
