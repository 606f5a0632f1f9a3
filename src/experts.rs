//! Dispatch of tokens to experts, and their combination.
