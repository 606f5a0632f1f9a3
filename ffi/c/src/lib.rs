//! Weftlink's C API.
