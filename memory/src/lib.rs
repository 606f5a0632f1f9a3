//! Weftlink's allocator of memory that peers can map.
