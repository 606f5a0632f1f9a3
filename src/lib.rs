//! Weftlink.
