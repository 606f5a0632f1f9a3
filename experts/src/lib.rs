//! Weftlink's dispatch of tokens to experts, and their combination.
