//! Weftlink's shared-memory backend.
