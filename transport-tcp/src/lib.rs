//! Weftlink's TCP backend.
